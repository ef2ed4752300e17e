"""A build's progress, on stderr."""

from collections.abc import Iterable, Iterator

from quackc.build.cache import Binary
from quackc.build.pool import Failure, Outcome
from quackc.model.family import Variant


def watch(outcomes: Iterable[Outcome[Variant, Binary]], total: int) -> Iterator[Outcome[Variant, Binary]]:
    """A bar on a terminal; elsewhere, as in a CI log, a line a variant."""
    # rich is slow to import, and a build with nothing to do never gets here.
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = "Compiling", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    # Refreshing by itself would take a thread, and workers are forked while the bar is up.
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=total)
        for done, outcome in enumerate(outcomes, 1):
            failed = isinstance(outcome.result, Failure)
            printed = "" if failed else outcome.output  # a failure's output comes with its reason, at the end
            if failed or printed or not console.is_terminal:
                console.print(f"[{done}/{total}] {outcome.job.id}{' FAILED' if failed else ''}\n{printed}".strip())
            bar.update(task, advance=1, refresh=True)
            yield outcome

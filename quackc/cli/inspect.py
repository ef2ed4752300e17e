"""`quackc inspect`."""

from collections import Counter, defaultdict
from pathlib import Path

import click

from quackc.build.contents import Contents, Entry, typed
from quackc.cli.output import bundle_argument, counted, echo_json, echo_table, json_option
from quackc.model.manifest import read_manifest


@click.command()
@bundle_argument
@json_option
def inspect(bundle: Path, as_json: bool) -> None:
    """List BUNDLE's variants: schedule, registers, shared memory, and whether each has passed on a GPU."""
    contents = typed(read_manifest(bundle), bundle)
    if as_json:
        report = contents.model_dump(exclude={"ops", "variants"})
        report["ops"] = [{"id": op.id, "family": op.family, "options": op.options} for op in contents.ops]
        report["variants"] = [
            entry.model_dump(exclude={"recipe", "cost"}) | {"threads": entry.recipe.block, "status": _status(entry)}
            for entry in contents.variants
        ]
        echo_json(report)
    else:
        _echo_report(bundle, contents)


def _status(entry: Entry) -> str:
    return "unchecked" if entry.check is None else "passed" if entry.check.passed else "failed"


def _verdict(entry: Entry) -> str:
    if entry.check is None:
        return "never run on a GPU"
    return f"{'passed' if entry.check.passed else 'FAILED'} on {entry.check.gpu}"


def _echo_report(bundle: Path, contents: Contents) -> None:
    toolchain = ", ".join(f"{name} {version}" for name, version in contents.toolchain.items() if "-libs-" not in name)
    click.echo(f"{contents.name}: {counted(len(contents.variants), 'variant')} of {counted(len(contents.ops), 'op')}")
    click.echo(f"Built with {toolchain}. Needs driver {contents.least_driver.version} or newer.")

    by_op = defaultdict(list)
    for entry in contents.variants:
        by_op[entry.op, entry.arch].append(entry)
    for (op, arch), entries in by_op.items():
        click.echo(f"\n{op} on {arch}")
        options = list(dict.fromkeys(option for entry in entries for option in entry.schedule))
        rows = [
            [
                *(entry.schedule.get(option, "-") for option in options),
                entry.recipe.block,
                entry.resources.registers,
                f"{entry.resources.shared_bytes / 1024:.1f} KiB",
                _verdict(entry),
                entry.id,
            ]
            for entry in entries
        ]
        echo_table([[*options, "threads", "registers", "shared", "check", "id"], *rows], indent="  ")

    tally = Counter(map(_status, contents.variants))
    click.echo(
        f"\nChecks: {tally['passed']} passed, {tally['failed']} failed, {tally['unchecked']} never run on a GPU."
    )
    if tally["unchecked"]:
        click.echo(f"Run `quackc check {bundle}` on a GPU, then build again to carry its records into the bundle.")

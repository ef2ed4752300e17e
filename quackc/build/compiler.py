"""Getting a binary for every variant: from the cache where it has one, else from the workers."""

import contextlib
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from quackc.build.cache import Binary, Cache, cache_key
from quackc.build.pool import Failure, Outcome, run_jobs
from quackc.build.sources import Sources
from quackc.model.errors import QuackcError
from quackc.model.family import Variant

# Passes outcomes through while it shows them. Its second argument is how many will come.
Watcher = Callable[[Iterable[Outcome[Variant, Binary]], int], Iterable[Outcome[Variant, Binary]]]


@dataclass(frozen=True)
class Compiler:
    cache: Cache
    toolchain: str
    workers: int
    timeout: float
    watch: Watcher

    def binaries(self, variants: Sequence[Variant]) -> tuple[dict[str, Binary], int]:
        """Each variant's binary by id, and how many had to be compiled."""
        sources = Sources()
        keys = {variant.id: cache_key(variant, self.toolchain, sources) for variant in variants}
        binaries = {name: binary for name, key in keys.items() if (binary := self.cache.get(key))}
        missing = [variant for variant in variants if variant.id not in binaries]
        if missing:
            binaries |= self._compile(missing, keys, sources)
        return binaries, len(missing)

    def _compile(self, variants: list[Variant], keys: dict[str, str], sources: Sources) -> dict[str, Binary]:
        self.cache.folder.mkdir(parents=True, exist_ok=True)
        from quackc.build.worker import build_binary  # here, so that a build with nothing to do imports no DSL

        binaries = {}
        failed = defaultdict(list)
        with contextlib.closing(run_jobs(build_binary, variants, self.workers, self.timeout)) as outcomes:
            for outcome in self.watch(outcomes, len(variants)):
                name = outcome.job.id
                if changed := sources.changed():  # else new code would be cached under the old code's key
                    raise QuackcError(f"{changed[0]} changed during the build. Build again.")
                if isinstance(outcome.result, Failure):
                    failed[f"{outcome.result.reason}\n{outcome.output[-2000:]}".strip()].append(name)
                else:
                    self.cache.put(keys[name], outcome.result)
                    binaries[name] = outcome.result
        if failed:
            raise QuackcError(_failure_report(failed, len(variants)))
        return binaries


def _failure_report(failed: dict[str, list[str]], attempted: int) -> str:
    lines = []
    for reason, names in sorted(failed.items()):
        lines += [f"{name} failed:" for name in sorted(names)]
        lines.append(textwrap.indent(reason, "    "))
    count = sum(map(len, failed.values()))
    return "\n".join([*lines, f"{count} of {attempted} variants failed to compile. The bundle was not written."])

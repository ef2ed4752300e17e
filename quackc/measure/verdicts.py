"""What a check finds, and how that goes into the records."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from quackc.measure.gpu import Gpu
from quackc.model.records import Records, recipe_digest


@dataclass(frozen=True)
class Step:
    """The case that is about to run, so that a hang or a crash can be pinned on it."""

    case: str


@dataclass(frozen=True)
class Failure:
    case: str
    fault: str

    def __str__(self) -> str:
        return f"{self.case}: {self.fault}"


@dataclass(frozen=True)
class Timed:
    case: str
    microseconds: float


@dataclass(frozen=True)
class Verdict:
    variant: Mapping[str, Any]  # its entry in the manifest
    # A skipped variant is for another GPU. An unchecked one was not run, through no fault of its own.
    status: Literal["passed", "failed", "skipped", "unchecked"]
    gpu: Gpu
    cases: int = 0
    failures: tuple[Failure, ...] = ()
    reason: str | None = None  # why it was skipped or is unchecked


def merged(records: Records, verdicts: Iterable[Verdict]) -> Records:
    """A variant's new record takes the place of those of its older cubins."""
    fresh = {verdict.variant["sha256"]: _record(verdict) for verdict in verdicts if verdict.status in _RECORDED}
    replaced = {record["variant"] for record in fresh.values()}
    return {digest: record for digest, record in records.items() if record["variant"] not in replaced} | fresh


_RECORDED = ("passed", "failed")


def _record(verdict: Verdict) -> dict[str, Any]:
    record = {
        "variant": verdict.variant["id"],
        "recipe": recipe_digest(dict(verdict.variant)),
        "passed": verdict.status == "passed",
        "gpu": verdict.gpu.name,
        "driver": verdict.gpu.driver,
    }
    return record | ({"failure": str(verdict.failures[0])} if verdict.failures else {})

"""A benchmark's results, as JSON data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any, NamedTuple

from quackc.measure.lineup import CUBLAS
from quackc.measure.shapes import Shape
from quackc.measure.timing import Timing


class Rival(NamedTuple):
    timing: Timing
    choice: str | None  # its variant or candidate


@dataclass
class Result:
    """One op on one shape. All of its timings are from one race."""

    op: str
    shape: Shape
    limit_us: float
    rotated_bytes: int
    variant: str | None = None  # the loader's choice
    ours: Timing | None = None
    rivals: dict[str, Rival] = field(default_factory=dict)
    variants: dict[str, Timing] = field(default_factory=dict)
    refusal: str | None = None
    faults: dict[str, str] = field(default_factory=dict)  # by variant
    rival_faults: dict[str, str] = field(default_factory=dict)

    def speedup(self, rival: str) -> float:
        assert self.ours
        return self.rivals[rival].timing.median / self.ours.median

    def share(self, timing: Timing | None) -> float:
        assert timing
        return self.limit_us / timing.median

    def as_json(self) -> dict[str, Any]:
        def timed(timing: Timing) -> dict[str, float]:
            share = round(self.share(timing), 4)
            return {"us": round(timing.median, 3), "spread": round(timing.spread, 4), "share_of_limit": share}

        return {
            "op": self.op,
            **{axis: getattr(self.shape, axis) for axis in ("m", "n", "k", "band")},
            "variant": self.variant,
            "limit_us": round(self.limit_us, 3),
            "rotated_bytes": self.rotated_bytes,
            "ours": timed(self.ours) if self.ours else None,
            "rivals": {
                name: {**timed(timing), "speedup": round(self.speedup(name), 4), "choice": choice}
                for name, (timing, choice) in self.rivals.items()
            },
            "variants": {name: timed(timing) for name, timing in self.variants.items()},
            "refusal": self.refusal,
            "faults": self.faults,
            "rival_faults": self.rival_faults,
        }


def means(results: Sequence[Result]) -> list[dict[str, Any]]:
    """For each op and rival: geometric means over each band, and over all of them where there are several."""
    met: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        for rival in result.rivals:
            met.setdefault((result.op, rival), []).append(result)
    rows = []
    for (op, rival), timed in met.items():
        names = dict.fromkeys(result.shape.band for result in timed)
        bands = {band: [result for result in timed if result.shape.band == band] for band in names}
        for band, members in (bands | {"all": timed} if len(bands) > 1 else bands).items():
            rows.append({"op": op, "rival": rival, "band": band, **_summary(members, rival)})
    return rows


def _summary(results: Sequence[Result], rival: str) -> dict[str, Any]:
    worst = min(results, key=lambda result: result.speedup(rival))
    return {
        "shapes": len(results),
        "speedup": round(geometric_mean(each.speedup(rival) for each in results), 4),
        "worst": round(worst.speedup(rival), 4),
        "worst_shape": str(worst.shape),
        "share_of_limit": round(geometric_mean(each.share(each.ours) for each in results), 4),
        "rival_share_of_limit": round(geometric_mean(each.share(each.rivals[rival].timing) for each in results), 4),
        "rival_over_cublas": round(geometric_mean(each.speedup(CUBLAS) / each.speedup(rival) for each in results), 4),
    }

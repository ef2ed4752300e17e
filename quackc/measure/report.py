"""A benchmark's results, as JSON data."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from quackc.measure.shapes import Shape
from quackc.measure.timing import Timing


@dataclass
class Result:
    """One op on one shape. All of its timings are from one race."""

    op: str
    shape: Shape
    limit_us: float
    rotated_bytes: int
    variant: str | None = None  # the loader's choice
    ours: Timing | None = None
    cublas: Timing | None = None
    plain: Timing | None = None
    variants: dict[str, Timing] = field(default_factory=dict)
    refusal: str | None = None
    faults: dict[str, str] = field(default_factory=dict)  # by variant

    def ratios(self) -> dict[str, float]:
        if not (self.ours and self.cublas):
            return {}
        return {
            "speed_over_cublas": self.cublas.median / self.ours.median,
            "share_of_limit": self.limit_us / self.ours.median,
            "cublas_share_of_limit": self.limit_us / self.cublas.median,
            **({"time_over_plain": self.ours.median / self.plain.median} if self.plain else {}),
        }

    def as_json(self) -> dict[str, Any]:
        timings = {"ours": self.ours, "cublas": self.cublas, "plain": self.plain}
        return {
            "op": self.op,
            **self.shape._asdict(),
            "variant": self.variant,
            "limit_us": round(self.limit_us, 3),
            "rotated_bytes": self.rotated_bytes,
            **{name: _timing(timing) for name, timing in timings.items() if timing},
            **{name: round(ratio, 4) for name, ratio in self.ratios().items()},
            "variants": {name: _timing(timing) for name, timing in self.variants.items()},
            "refusal": self.refusal,
            "faults": self.faults,
        }


def _timing(timing: Timing) -> dict[str, float]:
    return {"us": round(timing.median, 3), "spread": round(timing.spread, 4)}


def means(results: Sequence[Result]) -> list[dict[str, Any]]:
    """Geometric means for each op: over each band, and over all of them where there are several."""
    rows = []
    for op in dict.fromkeys(result.op for result in results):
        timed = [result for result in results if result.op == op and result.ratios()]
        bands: dict[str, list[dict[str, float]]] = {}
        for result in timed:
            bands.setdefault(result.shape.band, []).append(result.ratios())
        if len(bands) > 1:
            bands["all"] = [result.ratios() for result in timed]
        for band, ratios in bands.items():
            shared = [name for name in ratios[0] if all(name in each for each in ratios)]
            averages = {name: round(statistics.geometric_mean(each[name] for each in ratios), 4) for name in shared}
            worst = round(min(each["speed_over_cublas"] for each in ratios), 4)
            rows.append({"op": op, "band": band, "shapes": len(ratios), **averages, "worst_over_cublas": worst})
    return rows

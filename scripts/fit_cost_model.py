"""Fit the gemm cost model to the timings in `quackc tune`'s trial logs, and print the new coefficients.

Usage: python scripts/fit_cost_model.py SPEC LOG...   (needs numpy and scipy; no GPU)

Tune with a large --top first: a model fitted only to the candidates it already likes cannot learn of others.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from quackc.families import FAMILIES
from quackc.families.gemm.cost import FITTED, Fit, cost_formula
from quackc.spec import load_spec

SM_COUNT = 132
FUNCTIONS = {"min": np.minimum, "max": np.maximum, "ceil_div": lambda count, divisor: -(-count // divisor)}
COUNTS = ("columns", "batches", "tiles_m", "tiles_n", "likely_items")


class Timings:
    def __init__(self, spec: Path, logs: list[Path]) -> None:
        self.variants = {variant.id: variant for variant in load_spec(spec, FAMILIES).variants}
        trials = [json.loads(line) for log in logs for line in log.read_text().splitlines()]
        trials = [trial for trial in trials if "us" in trial and trial["variant"] in self.variants]
        self.measured = np.log([trial["us"] * 1000 for trial in trials])
        self.races = np.unique([trial["race"] for trial in trials], return_inverse=True)[1]
        self.places: dict[str, list[int]] = defaultdict(list)
        for place, trial in enumerate(trials):
            self.places[trial["variant"]].append(place)
        self.sizes = {axis: np.array([trial["sizes"][axis] for trial in trials]) for axis in "mnk"}
        best = np.array([self.measured[self.races == race].min() for race in range(self.races.max() + 1)])
        self.behind = self.measured - best[self.races]

    def predicted(self, fit: Fit) -> Any:
        costs = np.empty_like(self.measured)
        for name, places in self.places.items():
            variant = self.variants[name]
            names = {**FUNCTIONS, "sm_count": SM_COUNT, **{axis: size[places] for axis, size in self.sizes.items()}}
            for value, formula in [*variant.op.derived.items(), *((key, variant.recipe.values[key]) for key in COUNTS)]:
                names[value] = eval(formula, names)  # the launcher's formulas are also Python
            costs[places] = np.log(eval(cost_formula(variant.plan, fit), names))
        return costs

    def errors(self, fit: Fit) -> Any:
        """Only the order within a race picks a variant, and it matters most near the front."""
        error = self.predicted(fit) - self.measured
        weights = 1 / (1 + 8 * self.behind)
        shift = (np.bincount(self.races, error * weights) / np.bincount(self.races, weights))[self.races]
        return (error - 0.8 * shift) * weights

    def report(self, fit: Fit) -> str:
        costs = self.predicted(fit)
        races = (self.races == race for race in range(self.races.max() + 1))
        lost = np.array([self.behind[race][costs[race].argmin()] for race in races])
        return (
            f"its choice is {np.expm1(lost.mean()):.1%} behind the best on average, {np.expm1(lost.max()):.1%} at worst"
        )


def main(spec: str, *logs: str) -> None:
    timings, rng = Timings(Path(spec), list(map(Path, logs))), np.random.default_rng(0)
    print(f"{len(timings.measured)} timings; now {timings.report(FITTED)}")

    def scaled(factors: Any) -> Fit:
        return Fit(*(float(f"{value:.4g}") for value in np.array(FITTED) * factors))

    # The maxima make many local optima, so it starts from several places.
    starts = [np.exp(rng.normal(0, spread, len(FITTED))) for spread in (0, 0.2, 0.3, 0.3, 0.4)]
    results = [
        least_squares(
            lambda factors: timings.errors(scaled(factors)),
            start,
            bounds=(0.02, 50),
            diff_step=0.03,
            loss="soft_l1",
            f_scale=0.02,
            max_nfev=25,
        )
        for start in starts
    ]
    fit = scaled(min(results, key=lambda result: result.cost).x)
    print(f"{fit}\nwith that, {timings.report(fit)}")


if __name__ == "__main__":
    main(*sys.argv[1:])

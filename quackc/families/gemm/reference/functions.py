"""The epilogue's functions over intervals. Values are torch's own, and slopes are autograd's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from quackc.families.gemm.reference.intervals import APPROXIMATION, ROUNDING, TINY, Interval, enclose

CUBE_OVERFLOWS = 2.0**40


@dataclass(frozen=True)
class Curve:
    function: Callable[[Tensor], Tensor]
    # The absolute error allowed at an argument of this magnitude, beside the relative one. None if it is exact.
    error: Callable[[Tensor], Tensor] | None = None
    turns: tuple[float, ...] = ()  # where it has a least or greatest value
    bends: tuple[float, ...] = ()  # where its slope has one

    def value(self, x: Interval) -> Interval:
        extremes = self.function(self._samples(x, self.turns))
        return enclose(extremes.unbind(), [x], self.error(x.magnitude) if self.error else None)

    def slope(self, x: Interval) -> Interval:
        with torch.enable_grad():
            samples = self._samples(x, self.bends).requires_grad_()
            (extremes,) = torch.autograd.grad(self.function(samples).sum(), samples)
        # Slopes hold 1 - sigmoid, which cancels, times a power of x.
        error = 2 * APPROXIMATION * (1 + x.magnitude) if self.error else None
        return enclose(extremes.unbind(), [x], error).anything_where(~(x.magnitude < CUBE_OVERFLOWS))

    def _samples(self, x: Interval, inner: tuple[float, ...]) -> Tensor:
        low, high = x.low, x.high
        if self.error:  # the argument is scaled, and so rounded, on its way into exp2
            low, high = low - low.abs() * ROUNDING, high + high.abs() * ROUNDING
        return torch.stack([low, high, *(torch.minimum(low.clamp(min=point), high) for point in inner)])


def _underflow(magnitude: Tensor) -> Tensor:
    return magnitude * TINY


def _near_one(magnitude: Tensor) -> Tensor:
    """For functions that are computed through a sum with 1."""
    return torch.full_like(magnitude, APPROXIMATION)


def _near_one_times_x(magnitude: Tensor) -> Tensor:
    return magnitude * APPROXIMATION


CURVES = {
    "exp": Curve(torch.exp, torch.zeros_like),
    "relu": Curve(torch.relu),
    "relu_sq": Curve(lambda x: torch.relu(x).square()),
    "sigmoid": Curve(torch.sigmoid, torch.zeros_like, bends=(0.0,)),
    "tanh": Curve(torch.tanh, _near_one, bends=(0.0,)),
    "silu": Curve(functional.silu, _underflow, (-1.278465,), (-2.399357, 2.399357)),
    "gelu": Curve(partial(functional.gelu, approximate="tanh"), _near_one_times_x, (-0.752461,), (-1.4185, 1.4185)),
    "gelu_erf": Curve(functional.gelu, _near_one_times_x, (-0.751792,), (-1.414214, 1.414214)),
    "softplus": Curve(functional.softplus, _near_one),
}
GATES = {"glu": "sigmoid", "reglu": "relu", "geglu": "gelu", "swiglu": "silu"}


def gated(name: str, gate: Interval, up: Interval, *constants: Interval) -> Interval:
    if name in GATES:
        return CURVES[GATES[name]].value(gate) * up
    alpha, limit = constants
    gate = gate.min(limit)
    return gate * CURVES["sigmoid"].value(alpha * gate) * _clamped_plus_one(up, limit)


def gated_slopes(name: str, gate: Interval, up: Interval, *constants: Interval) -> tuple[Interval, Interval]:
    """By the gate, and by the up value."""
    if name in GATES:
        curve = CURVES[GATES[name]]
        return curve.slope(gate) * up, curve.value(gate)
    alpha, limit = constants
    capped = gate.min(limit)
    scaled = alpha * capped
    by_gate = CURVES["silu"].slope(scaled) * _clamped_plus_one(up, limit) * (limit - gate).step()
    by_up = capped * CURVES["sigmoid"].value(scaled) * (limit - up).step() * (up + limit).step()
    return by_gate, by_up


def _clamped_plus_one(up: Interval, limit: Interval) -> Interval:
    return up.max(-limit).min(limit) + Interval.number(1, up.low.device)

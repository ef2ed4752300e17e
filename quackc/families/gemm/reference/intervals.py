"""Interval arithmetic in float64 that encloses whatever sound f32 code can compute.

An interval stays a single point for as long as f32 is exact, so simple epilogues are compared bit for bit.
NaN bounds mean NaN. Once a value may have overflowed, what follows from it may be anything: (-inf, inf).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

LARGEST = torch.finfo(torch.float32).max
TINY = 2.0**-125  # f32 instructions may flush what is smaller to zero
ROUNDING = 2.0**-22  # a few roundings, so that fusing or reordering a product stays inside
APPROXIMATION = 2.0**-19  # a short chain of the hardware's approximate exp2, log2 and reciprocal


@dataclass(frozen=True)
class Interval:
    low: Tensor
    high: Tensor

    @classmethod
    def point(cls, value: Tensor) -> "Interval":
        value = value.double()
        return cls(value, value)

    @classmethod
    def number(cls, value: float, device: torch.device) -> "Interval":
        return enclose([torch.full((1, 1), value, dtype=torch.float64, device=device)], [])

    @property
    def magnitude(self) -> Tensor:
        return torch.maximum(self.low.abs(), self.high.abs())

    def map(self, rearrange: Callable[[Tensor], Tensor]) -> "Interval":
        return Interval(rearrange(self.low), rearrange(self.high))

    def anything_where(self, unknown: Tensor) -> "Interval":
        return Interval(torch.where(unknown, -torch.inf, self.low), torch.where(unknown, torch.inf, self.high))

    def __neg__(self) -> "Interval":
        return Interval(-self.high, -self.low)

    def __add__(self, other: "Interval") -> "Interval":
        return enclose([self.low + other.low, self.high + other.high], [self, other])

    def __sub__(self, other: "Interval") -> "Interval":
        return self + -other

    def __mul__(self, other: "Interval") -> "Interval":
        return enclose([x * y for x in (self.low, self.high) for y in (other.low, other.high)], [self, other])

    def __truediv__(self, other: "Interval") -> "Interval":
        corners = [x / y for x in (self.low, self.high) for y in (other.low, other.high)]
        quotient = enclose(corners, [self, other], absolute=self.magnitude * TINY)  # the reciprocal may be flushed
        return quotient.anything_where((other.low <= TINY) & (other.high >= -TINY))

    def min(self, other: "Interval") -> "Interval":
        return enclose([torch.minimum(self.low, other.low), torch.minimum(self.high, other.high)], [self, other])

    def max(self, other: "Interval") -> "Interval":
        return -(-self).min(-other)

    def step(self) -> "Interval":
        """1 above zero and 0 below it. At the step itself either will do."""
        return Interval((self.low > 0).double(), (self.high >= 0).double())


def enclose(extremes: Sequence[Tensor], arguments: Sequence[Interval], absolute: Tensor | None = None) -> Interval:
    """One f32 step, whose true value lies between the least and the greatest of `extremes`.

    A step with an `absolute` error is approximate. Any other is exact where f32 can hold its result.
    """
    low = reduce(torch.minimum, extremes).clamp(-2 * LARGEST, 2 * LARGEST)
    high = reduce(torch.maximum, extremes).clamp(-2 * LARGEST, 2 * LARGEST)
    if absolute is None:
        exact = (low == high) & (low.float() == low) & ((low == 0) | (low.abs() >= TINY))
        low, high = (
            torch.where(exact, low, low - low.abs() * ROUNDING - TINY),
            torch.where(exact, high, high + high.abs() * ROUNDING + TINY),
        )
    else:
        low = low - low.abs() * APPROXIMATION - (absolute + TINY)
        high = high + high.abs() * APPROXIMATION + (absolute + TINY)
    result = Interval(
        torch.where(low < -LARGEST, -torch.inf, low.clamp(max=LARGEST)),
        torch.where(high > LARGEST, torch.inf, high.clamp(min=-LARGEST)),
    )
    if not arguments:
        return result
    return result.anything_where(reduce(torch.logical_or, ((x.high - x.low).isinf() for x in arguments)))

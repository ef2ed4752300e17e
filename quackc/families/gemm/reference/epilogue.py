"""An epilogue's tree, evaluated over intervals. A paired value keeps the column order that it has in memory."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from quackc.families.gemm.expression import GATED, Node
from quackc.families.gemm.reference.functions import CURVES, gated, gated_slopes
from quackc.families.gemm.reference.intervals import Interval


def _scale(scalar: Interval, tile: Interval) -> Interval:
    return scalar * tile.map(lambda bound: torch.where(scalar.magnitude == 0, 0.0, bound))


_ARITHMETIC: dict[str, Callable[..., Interval]] = {
    "neg": operator.neg,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "min": Interval.min,
    "max": Interval.max,
    "clamp": lambda x, least, most: x.max(least).min(most),
    "scale": _scale,
}


@dataclass(frozen=True)
class Evaluator:
    values: Mapping[str, Interval]  # acc and the operands, each broadcastable to (..., rows, its width)
    columns: int  # a gate and its up value are one column
    interleaved: bool

    def __call__(self, node: Node) -> Interval:
        if node.op == "name":
            return self.values[str(node.value)]
        if node.op == "number":
            return Interval.number(float(node.value or 0), self.values["acc"].low.device)
        if node.op in _ARITHMETIC:
            return _ARITHMETIC[node.op](*map(self, node.arguments))
        first, *others = node.arguments
        if node.op in CURVES:
            return CURVES[node.op].value(self(first))
        if node.op in GATED:
            return gated(node.op, *self._gate_and_up(first), *map(self, others))
        return self._backward(node.op.removeprefix("d"), first, *map(self, others))

    def _backward(self, name: str, saved: Node, gradient: Interval, *constants: Interval) -> Interval:
        # A slope of 0 may be applied by selecting or by multiplying, and the two treat NaN differently.
        unknown = gradient.low.isnan()
        if name in CURVES:
            return (CURVES[name].slope(self(saved)) * gradient).anything_where(unknown)
        gate, up = self._gate_and_up(saved)
        unknown = unknown | gate.low.isnan() | up.low.isnan()
        by_gate, by_up = ((s * gradient).anything_where(unknown) for s in gated_slopes(name, gate, up, *constants))
        return Interval(self._join(by_gate.low, by_up.low), self._join(by_gate.high, by_up.high))

    def _gate_and_up(self, node: Node) -> tuple[Interval, Interval]:
        if node.op == "pair":
            return self(node.arguments[0]), self(node.arguments[1])
        paired = self(node)
        if paired.low.shape[-1] == 1:  # it does not vary along n
            return paired, paired
        if self.interleaved:
            return paired.map(lambda x: x[..., 0::2]), paired.map(lambda x: x[..., 1::2])
        return paired.map(lambda x: x[..., : self.columns]), paired.map(lambda x: x[..., self.columns :])

    def _join(self, gate: Tensor, up: Tensor) -> Tensor:
        shape = (*self.values["acc"].low.shape[:-1], self.columns)
        return torch.stack([gate.expand(shape), up.expand(shape)], -1 if self.interleaved else -2).flatten(-2)

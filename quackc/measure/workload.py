"""Random operands for timing dense gemm ops on one shape, shared between the rivals in a race."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from quackc.families.gemm.op import problem_of
from quackc.families.gemm.reference.operands import axis_sizes, scalars, torch_dtype
from quackc.families.gemm.reference.results import expect
from quackc.measure.compare import Judge
from quackc.measure.shapes import Shape
from quackc.model.cases import Expected
from quackc.model.signature import Op, Tensor

ROTATION_BYTES = 300_000_000  # six times an H100's L2, so that no call finds its weights there
MOST_COPIES = 512  # of a tiny weight, which then does stay in L2
SAMPLED_ROW_STEP = 61  # under the least tile height that a large M is likely to meet, and prime


class Workload:
    def __init__(self, shape: Shape, device: torch.device, rotation_bytes: int = ROTATION_BYTES) -> None:
        self.shape, self._device = shape, device
        self.copies = min(math.ceil(rotation_bytes / (2 * shape.n * shape.k)), MOST_COPIES)
        self._generator = torch.Generator(device).manual_seed(0)
        self._tensors: dict[tuple[object, ...], torch.Tensor] = {}

    def operands(self, op: Op) -> dict[str, Any]:
        """All that a call takes. `b` is a stack of the copies that the calls rotate through."""
        problem = problem_of(op.options)
        sizes = axis_sizes(self.shape.m, self.shape.n, self.shape.k)
        tensors = {tensor.name: self._tensor(tensor, sizes, op.options["dtype"]) for tensor in op.tensors}
        return {**tensors, **scalars(problem), **({"seed": 1} if problem.stochastic else {})}

    def _tensor(self, tensor: Tensor, sizes: Mapping[str, int], usual_dtype: str) -> torch.Tensor:
        dtype = usual_dtype if usual_dtype in tensor.dtypes else tensor.dtypes[0]
        shape = [self.copies] * (tensor.name == "b") + [sizes[axis] for axis in tensor.axes]
        key = (tensor.name, dtype, tensor.contiguous, tensor.role, *shape)
        if key not in self._tensors:
            transposed = tensor.contiguous not in (None, tensor.axes[-1])
            *outer, inner = [*shape[:-2], shape[-1], shape[-2]] if transposed else shape
            # M is a count of tokens, so nobody would leave its rows unaligned on purpose.
            pitch = inner + -inner % 8 if tensor.contiguous == "m" else inner
            values = torch.empty((*outer, pitch), dtype=torch_dtype(dtype), device=self._device)
            values.normal_(std=self.shape.k**-0.5 if tensor.name == "b" else 1, generator=self._generator)
            self._tensors[key] = values[..., :inner].mT if transposed else values[..., :inner]
        return self._tensors[key]


class SpotCheck:
    """The reference for some rows of one op's result on the first weight; all rows would outlast the timing."""

    def __init__(self, op: Op, operands: Mapping[str, Any], tolerance: float = 0) -> None:
        m = len(operands["a"])
        rows = sorted({*range(0, m, SAMPLED_ROW_STEP if m > 128 else 1), m - 1})
        self._rows = torch.tensor(rows, device=operands["a"].device)
        self._outputs = {tensor.name: operands[tensor.name] for tensor in op.tensors if tensor.role != "input"}
        self._updates = {tensor.name for tensor in op.tensors if tensor.role == "update"}
        self.reset()
        by_row = {tensor.name: operands[tensor.name][self._rows] for tensor in op.tensors if tensor.axes[0] == "m"}
        expected = expect(problem_of(op.options), {**operands, **by_row, "b": operands["b"][0]}, exact_sums=False)
        self._judges = {name: Judge(_widened(bounds, tolerance)) for name, bounds in expected.items()}

    def reset(self) -> None:
        for name, output in self._outputs.items():
            output.fill_(1 if name in self._updates else torch.nan)

    def fault(self) -> str | None:
        faults = (
            judge.explain(f"sampled {name}", self._outputs[name][self._rows]) for name, judge in self._judges.items()
        )
        return next(filter(None, faults), None)


def _widened(bounds: Expected, tolerance: float) -> Expected:
    """By this share of 1 + |value|."""
    if not tolerance:
        return bounds
    margin = tolerance * (1 + bounds.high.abs())
    return replace(bounds, low=bounds.low - margin, high=bounds.high + margin)

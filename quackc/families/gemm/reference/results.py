"""The results that a gemm call may give, from its operands."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from quackc.families.gemm.problem import Matrix, Problem, Vector
from quackc.families.gemm.reference.epilogue import Evaluator
from quackc.families.gemm.reference.intervals import Interval
from quackc.families.gemm.reference.operands import torch_dtype
from quackc.model.cases import Expected

SLAB_ELEMENTS = 1 << 22  # intervals take many times the output's memory, so a large one goes in slabs of rows
BF16_DROPPED_BITS = 0xFFFF


def expect(problem: Problem, operands: Mapping[str, Any], exact_sums: bool) -> dict[str, Expected]:
    """`exact_sums` promises that f32 holds every partial sum of the product."""
    offsets = operands[f"cu_seqlens_{problem.varlen}"].tolist() if problem.varlen else []
    acc = _accumulator(problem, operands, offsets, exact_sums)
    *_, m, n = acc.low.shape
    columns = n // 2 if problem.epilogue.paired_acc else n
    group, written = _groups(problem, offsets, acc.low)
    values = {"acc": acc, **_epilogue_operands(problem, operands, group)}
    parts: tuple[Matrix | Vector, ...] = (problem.b, *problem.outputs, *problem.tiles, *problem.vectors)
    interleaved = any(part.pairing == "interleaved" for part in parts)

    slabs: dict[str, list[Expected]] = {matrix.name: [] for matrix in problem.outputs}
    height = max(SLAB_ELEMENTS * m // max(acc.low.numel(), 1), 1)
    for first in range(0, max(m, 1), height):
        slab = {name: _rows(value, slice(first, first + height)) for name, value in values.items()}
        evaluate = Evaluator(slab, columns, interleaved)
        for output, matrix in zip(problem.epilogue.outputs, problem.outputs, strict=True):
            shape = (*slab["acc"].low.shape[:-1], columns * (1 + output.paired))
            slabs[matrix.name].append(_rounded(problem, matrix, evaluate(output.value), shape))

    results = {name: _joined(pieces, written) for name, pieces in slabs.items()}
    if problem.add_to_output:
        results["out"] = _added(results["out"], operands["out"])
    return results


def _accumulator(problem: Problem, operands: Mapping[str, Any], offsets: list[int], exact_sums: bool) -> Interval:
    a, b = operands["a"].double(), operands["b"].double()
    if problem.gather:
        a = a.index_select(0 if problem.varlen == "m" else 1, operands["a_idx"])
    acc = _product(problem, a, b, offsets)
    if exact_sums:
        return Interval.point(acc)
    # Each addition errs by up to 2^-24 of the sum of magnitudes. Tensor cores truncate, but add 16 terms at once.
    error = _product(problem, a.abs(), b.abs(), offsets) * ((a.shape[-1] + 8) * 2.0**-24)
    return Interval(acc - error, acc + error)


def _product(problem: Problem, a: Tensor, b: Tensor, offsets: list[int]) -> Tensor:
    if not problem.varlen:
        return a @ b.mT
    spans = [slice(*ends) for ends in pairwise(offsets)]
    acc = a.new_zeros((len(spans),) * (problem.varlen == "k") + (a.shape[-2], b.shape[-2]))
    for group, span in enumerate(spans):
        if problem.varlen == "m":
            acc[span] = a[span] @ b[group].T
        elif problem.varlen == "n":
            acc[:, span] = a[group] @ b[span].T
        else:
            acc[group] = a[:, span] @ b[:, span].T
    return acc


def _groups(problem: Problem, offsets: list[int], acc: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Where groups cut the output: the group of each row or column, and whether it has one."""
    if problem.varlen not in ("m", "n"):
        return None, None
    places = torch.arange(acc.shape[problem.varlen == "n"], device=acc.device)
    group = (places[:, None] >= torch.tensor(offsets[:-1], device=acc.device)[1:]).sum(1)
    inside = (places >= offsets[0]) & (places < offsets[-1])
    return group, inside[:, None] if problem.varlen == "m" else inside[None, :]


def _epilogue_operands(problem: Problem, operands: Mapping[str, Any], group: Tensor | None) -> dict[str, Interval]:
    values = {tile.name: Interval.point(operands[tile.name]) for tile in problem.tiles}
    for vector in problem.vectors:
        given = operands[vector.name]
        if group is not None and given.ndim == 2:
            given = given[group] if vector.axis == "n" else given[group].T
        else:
            given = given.unsqueeze(-2 if vector.axis == "n" else -1)
        values[vector.name] = Interval.point(given)
    for name in problem.scalars:
        values[name] = Interval.number(float(operands[name]), operands["a"].device)
    return values


def _rows(value: Interval, rows: slice) -> Interval:
    return value if value.low.shape[-2] == 1 else value.map(lambda bound: bound[..., rows, :])


def _rounded(problem: Problem, matrix: Matrix, value: Interval, shape: tuple[int, ...]) -> Expected:
    """Rounding never changes the order of two values, so the rounded bounds bound the rounded value."""
    low, high = value.low.float().expand(shape), value.high.float().expand(shape)
    if not (problem.stochastic and matrix.dtype == "bf16"):
        return Expected(low.to(torch_dtype(matrix.dtype)), high.to(torch_dtype(matrix.dtype)))
    below, above = _bf16_below(low), -_bf16_below(-high)
    mean = torch.where((high - low) * 128 < above - below, (low + high) / 2, torch.nan)
    return Expected(below.bfloat16(), above.bfloat16(), mean=mean)


def _bf16_below(x: Tensor) -> Tensor:
    bits = x.contiguous().view(torch.int32)
    below = (torch.where(x < 0, bits + BF16_DROPPED_BITS, bits) & ~BF16_DROPPED_BITS).view(torch.float32)
    return torch.where(x.isnan(), x, below)


def _joined(slabs: list[Expected], written: Tensor | None) -> Expected:
    low, high = torch.cat([slab.low for slab in slabs], -2), torch.cat([slab.high for slab in slabs], -2)
    means = [slab.mean for slab in slabs if slab.mean is not None]
    mean = torch.cat(means, -2) if means else None
    return Expected(low, high, None if written is None else written.expand(low.shape), mean)


def _added(result: Expected, old: Tensor) -> Expected:
    anything = (result.low == -torch.inf) & (result.high == torch.inf)
    low, high = (torch.where(anything, bound, bound + old) for bound in (result.low, result.high))
    return replace(result, low=low, high=high)

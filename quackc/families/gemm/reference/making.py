"""From the outline of a case to its tensors and expected results."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import torch

from quackc.families.gemm.op import problem_of
from quackc.families.gemm.problem import Problem
from quackc.families.gemm.reference.operands import Sampler, axis_sizes, sampled, scalars
from quackc.families.gemm.reference.results import expect
from quackc.model.cases import Case, Layout
from quackc.model.signature import Op


@dataclass(frozen=True)
class Draft:
    name: str
    m: int
    columns: int  # a gate and its up value are one column
    k: int
    layout: Layout = "padded"
    layouts: Mapping[str, Layout] = field(default_factory=dict)  # exceptions
    unaligned: bool = False
    allocates: bool = False
    aliases: Mapping[str, str] = field(default_factory=dict)
    keywords: Mapping[str, float | int] = field(default_factory=dict)
    on_device: bool | None = None  # whether scalars are tensors; None takes turns

    batches: int = 3
    groups: tuple[int, ...] | None = None  # their lengths, which then set the varlen axis; None cuts it in three
    outside: tuple[int, int] = (0, 0)  # what the axis has before the first group and after the last
    source: int | None = None  # of a gather; None makes it longer than the axis
    permuted: bool = False
    shared: tuple[str, ...] = ()  # tensors with batch stride 0
    unbatched: tuple[str, ...] = ()  # tensors with no batch axis

    exact: bool = True
    all_nan: tuple[str, ...] = ()
    nan_in_a: bool = False
    seeded: bool = False


def make_case(op: Op, draft: Draft, number: int, device: torch.device) -> Case:
    """Choices that a draft leaves open take turns by its number: the function, vector dtypes and kind of scalar."""
    problem = problem_of(op.options)
    sizes, offsets = _sizes(problem, draft)
    depth = max(end - start for start, end in pairwise(offsets)) if problem.varlen == "k" else sizes["k"]
    sampler = Sampler(sizes, torch.Generator(device).manual_seed(number), draft.exact, depth)
    operands: dict[str, Any] = {
        tensor.name: sampler.tensor(tensor, tensor.dtypes[(number + place) % len(tensor.dtypes)])
        for place, tensor in enumerate(sampled(op))
    }
    integers = _integers(problem, draft, sizes, offsets, random.Random(number))
    operands |= {name: torch.tensor(values, dtype=torch.int32, device=device) for name, values in integers.items()}
    if problem.varlen:
        _spoil_unused(problem, operands, offsets, integers.get("a_idx", []))
    _apply_oddities(draft, operands)
    operands |= _scalars(op, problem, draft, number, device)
    return Case(
        name=draft.name,
        sizes={axis: sizes[axis] for axis in ("l", "m", "n", "k", "source") if axis in sizes},
        function=op.functions[number % len(op.functions)].name,
        operands=operands,
        expected=expect(problem, operands, draft.exact),
        layouts={tensor.name: draft.layouts.get(tensor.name, draft.layout) for tensor in op.tensors},
        aliases=draft.aliases,
        unaligned=draft.unaligned,
        allocates=draft.allocates,
        seed="seed" if draft.seeded else None,
    )


def _sizes(problem: Problem, draft: Draft) -> tuple[dict[str, int], list[int]]:
    m, columns, k = draft.m, draft.columns, draft.k
    matrices = (problem.b, *problem.outputs, *problem.tiles)
    if not draft.unaligned:
        # TMA stores whole vectors, a gather loads them, and the up half of a row must start on one.
        stored = problem.outputs[0].inner if problem.outputs[0].inner != problem.varlen else None
        gathered = problem.a.inner if problem.gather else None
        if "m" in (stored, gathered):
            m = _whole_vectors(m)
        if gathered == "k":
            k = _whole_vectors(k)
        if stored == "n" or any(matrix.pairing == "concat" and matrix.inner == "n" for matrix in matrices):
            columns = _whole_vectors(columns)
    sizes = axis_sizes(m, columns * (1 + problem.epilogue.paired_acc), k)
    if not problem.varlen:
        return sizes | ({"l": draft.batches} if problem.batched else {}), []
    length = sizes[problem.varlen]
    groups = draft.groups or (length // 7, length - length // 7 - length // 9, length // 9)
    offsets = list(accumulate(groups, initial=draft.outside[0]))
    sizes |= {"l": len(groups), problem.varlen: offsets[-1] + draft.outside[1]}
    if problem.gather:
        sizes["source"] = draft.source or sizes[problem.varlen] + 40
    return sizes, offsets


def _whole_vectors(size: int) -> int:
    """A nearby multiple of 8 on the same side of a tile's edge."""
    return size - 7 if size % 16 == 15 else size + -size % 8


def _integers(
    problem: Problem, draft: Draft, sizes: Mapping[str, int], offsets: list[int], chance: random.Random
) -> dict[str, list[int]]:
    integers = {}
    if problem.varlen:
        integers[f"cu_seqlens_{problem.varlen}"] = offsets
        if problem.gather:
            integers["a_idx"] = chance.choices(range(sizes["source"]), k=sizes[problem.varlen])
    if draft.permuted:
        order = chance.sample(range(sizes["l"]), sizes["l"])
        integers["batch_idx_permute"] = order[::-1] if order == sorted(order) else order
    return integers


def _spoil_unused(problem: Problem, operands: dict[str, Any], offsets: list[int], indices: list[int]) -> None:
    """NaN wherever no group may look."""
    first, end = offsets[0], offsets[-1]
    for matrix in problem.a, problem.b:
        values = operands[matrix.name]
        along = values.T if problem.varlen == "k" else values
        if matrix.stacked:
            unused = [group for group, (start, stop) in enumerate(pairwise(offsets)) if start == stop]
        else:
            used = set(indices[first:end] if problem.gather and matrix is problem.a else range(first, end))
            unused = [place for place in range(len(along)) if place not in used]
        if unused and along.numel():
            along.index_fill_(0, torch.tensor(unused, device=values.device), torch.nan)


def _apply_oddities(draft: Draft, operands: dict[str, Any]) -> None:
    for name in draft.shared:
        operands[name] = operands[name][0].expand_as(operands[name])
    for name in draft.unbatched:
        operands[name] = operands[name][0]
    for name in draft.all_nan:
        operands[name].fill_(torch.nan)
    if draft.nan_in_a:
        operands["a"][..., 70, 35] = torch.nan
    for output in draft.aliases.keys() & operands.keys():  # an update starts out as the tile that it is
        operands[output] = operands[draft.aliases[output]]


def _scalars(op: Op, problem: Problem, draft: Draft, number: int, device: torch.device) -> dict[str, Any]:
    values: dict[str, Any] = {**scalars(problem), **draft.keywords}
    if problem.stochastic:
        values["seed"] = 2**40 + number
    if number // 2 % 2 if draft.on_device is None else draft.on_device:
        for scalar in op.scalars:
            if scalar.on_device:
                dtype = torch.float32 if scalar.dtype == "f32" else torch.int64
                values[scalar.name] = torch.full((1,), values[scalar.name], dtype=dtype, device=device)
    return values

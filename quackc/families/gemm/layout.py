"""Where everything lies in a CTA's shared memory."""

from dataclasses import replace
from typing import NamedTuple, TypeVar

from quackc.families.gemm.plan import (
    BARRIER_BYTES,
    ROW_TILE,
    STORE_BUFFERS,
    WORK_SLOTS,
    Barriers,
    Box,
    Plan,
    Staging,
    vectors_along,
)
from quackc.families.gemm.problem import SCALE_BLOCK, Matrix
from quackc.model.errors import Illegal

SWIZZLE_SPAN = 128
SWIZZLE_PERIOD = 8 * SWIZZLE_SPAN
MOST_STAGES = 16
RELAY_SLOTS = 5  # two barriers, and the six words of a work item
RESERVED_BYTES = 1024  # of an SM's shared memory, for each resident CTA

AnyPlan = TypeVar("AnyPlan", bound=Plan)


def fit(plan: AnyPlan, stages: int | None, capacity: int) -> AnyPlan:
    """Stages come first, since they feed the tensor cores; the epilogue gets the room that is left."""
    chunks, needs = _chunk_widths(plan), _needs(plan)
    modest = next(chunk for chunk in chunks if chunk <= 32)
    depths = (2,) if not plan.problem.tiles else (4, 3, 2) if plan.has_producer else (8, 4, 2)
    for count in [stages] if stages else range(min(capacity // sum(needs.operands), MOST_STAGES), 1, -1):
        # Narrower chunks cost little beside a ring that is too shallow to hide a load.
        for chunk in (chunk for chunk in chunks if chunk >= (modest if count > 4 and not stages else min(modest, 16))):
            for depth in depths:
                if _offsets(needs, count, chunk, depth)[-1] <= capacity:
                    return _place(plan, _with_whole_tile(plan, needs, count, chunk, capacity), count, chunk, depth)
    needed = _offsets(needs, stages or 2, min(modest, 16), 2)[-1]
    reason = f"{stages or 2} stages of this tile need {needed} bytes of shared memory, and a CTA has {capacity}"
    raise Illegal(reason, "stages", "tile", "tile_k")


def _staged(plan: Plan) -> list[Matrix]:
    return [matrix for matrix in plan.problem.outputs + plan.problem.tiles if plan.stages_through_tma(matrix)]


def _chunk_widths(plan: Plan) -> list[int]:
    axis = plan.columns.axis
    column_bytes = [matrix.element_bytes * matrix.scale(axis) for matrix in _staged(plan) if matrix.inner == axis]
    widest = SWIZZLE_SPAN // max(column_bytes, default=4)
    if plan.stores_wide:
        widths = [chunk for chunk in (64, 48, 32, 16) if chunk <= plan.step(axis) and (plan.swapped or chunk != 48)]
        # Each chunk's barriers cost as much as a few more columns.
        return sorted(widths, key=lambda chunk: -(-plan.step(axis) // chunk) * (chunk + 16) * plan.swapped)
    # A chunk of every matrix, and of every other part's accumulators, is in registers at once.
    parts = plan.split_k * plan.k_slices
    if len(plan.problem.outputs + plan.problem.tiles) > 3 or parts > (2 if plan.resident_ctas > 1 else 4):
        widest = 16
    elif parts > 2 or (plan.uses_mma_sync and len(plan.problem.outputs + plan.problem.tiles) > 2):
        widest = min(widest, 32)
    return [chunk for chunk in (64, 32, 16, 8) if chunk <= widest and plan.step(axis) % chunk == 0]


class _Buffers(NamedTuple):
    """Those of one output or [m, n] operand."""

    matrix: Matrix
    column_bytes: int  # of every warp's row tile
    width: int  # 0 stands for the chunk's
    depth: int  # 0 stands for that of the loads


class _Needs(NamedTuple):
    """Bytes of shared memory, in a form that makes trying a layout cheap."""

    operands: tuple[int, int]  # for each stage
    buffers: list[_Buffers]
    scales: list[int]  # for each stage
    vectors: int
    partials: int
    warps: int
    has_producer: bool
    relays_work: bool


def _needs(plan: Plan) -> _Needs:
    problem, warps, axis = plan.problem, 4 * plan.warpgroups, plan.columns.axis
    owners = warps // plan.k_slices
    buffers = []
    for matrix in _staged(plan):
        column_bytes = owners * ROW_TILE * matrix.element_bytes * (2 if matrix.pairing else 1)
        # A quantised block spans several chunks, which gives its store time to drain.
        whole_blocks = matrix.quantised and not plan.swapped
        stores = STORE_BUFFERS if plan.has_producer and not whole_blocks else 1
        buffers.append(_Buffers(matrix, column_bytes, SCALE_BLOCK * whole_blocks, stores * (matrix in problem.outputs)))
    partials = (-(-warps // plan.split_k) * (plan.split_k - 1) + warps - owners) * plan.partial_bytes
    if plan.swapped and any(output.quantised for output in problem.outputs):
        partials = warps * plan.step(axis) * 4  # each warp's largest value of each token
    return _Needs(
        operands=(plan.rows.stage_bytes, plan.columns.stage_bytes),
        buffers=buffers,
        scales=[side.stage_bytes for side in plan.scales],
        vectors=plan.warpgroups * len(vectors_along(problem, axis)) * plan.step(axis) * 4,
        partials=partials,
        warps=warps,
        has_producer=plan.has_producer,
        relays_work=plan.relays_work,
    )


def _offsets(needs: _Needs, stages: int, chunk: int, load_depth: int) -> list[int]:
    """Of A and B, the buffers, the scales, the vectors, split-K's partials, the barriers and the end."""
    end = 0

    def take(size: int, alignment: int) -> int:
        nonlocal end
        start = -(-end // alignment) * alignment
        end = start + size
        return start

    offsets = [take(stages * size, SWIZZLE_PERIOD) for size in needs.operands]
    ring_end = end
    if not needs.has_producer:
        end = 0  # nothing fills the ring during an epilogue, which can therefore use its room
    for _, column_bytes, width, depth in needs.buffers:
        offsets.append(take(column_bytes * (width or chunk) * (depth or load_depth), SWIZZLE_PERIOD))
    overlaid = None if needs.has_producer else take(needs.partials, 16)
    end = max(end, ring_end)
    offsets += [take(stages * size, 16) for size in needs.scales]
    offsets += take(needs.vectors, 16), take(needs.partials, 16) if overlaid is None else overlaid
    for count in (
        stages,
        stages,
        2,
        needs.warps * load_depth,
        WORK_SLOTS,
        WORK_SLOTS,
        WORK_SLOTS,
        needs.warps,
        needs.warps,
        RELAY_SLOTS * needs.relays_work,
    ):
        offsets.append(take(count * BARRIER_BYTES * needs.has_producer, BARRIER_BYTES))
    return [*offsets, end]


def _with_whole_tile(plan: Plan, needs: _Needs, stages: int, chunk: int, capacity: int) -> _Needs:
    """If the stages leave room for a buffer for each chunk, wide stores never wait for TMA."""
    if plan.store != "wide":
        return needs
    depth = max(replace(plan, chunk=chunk).chunks, STORE_BUFFERS)
    whole = needs._replace(buffers=[buffers._replace(depth=depth) for buffers in needs.buffers])
    return whole if _offsets(whole, stages, chunk, 0)[-1] <= capacity else needs


def _place(plan: AnyPlan, needs: _Needs, stages: int, chunk: int, load_depth: int) -> AnyPlan:
    problem = plan.problem
    offsets = iter(_offsets(needs, stages, chunk, load_depth))
    rows, columns = (replace(operand, offset=next(offsets)) for operand in (plan.rows, plan.columns))
    stagings = []
    for matrix, _, width, depth in needs.buffers:
        sides = {rows.axis: ROW_TILE * plan.buffer_warps, columns.axis: width or chunk}
        inner = sides[matrix.inner] * matrix.scale(matrix.inner)
        box = Box(
            matrix, inner, sides[matrix.outer], clipped=matrix.outer == problem.varlen and matrix in problem.outputs
        )
        stagings.append(Staging(box, depth or load_depth, next(offsets)))
    scales = tuple(replace(side, offset=next(offsets)) for side in plan.scales)
    vectors_offset, partials_offset, *barriers, end = offsets
    return replace(
        plan,
        rows=rows,
        columns=columns,
        scales=scales,
        stages=stages,
        chunk=chunk,
        stagings=tuple(stagings),
        vectors_offset=vectors_offset,
        partials_offset=partials_offset,
        barriers=Barriers(*barriers),
        shared_bytes=end,
    )

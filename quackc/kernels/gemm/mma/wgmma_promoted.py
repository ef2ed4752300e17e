"""WGMMA with FP8 promotion: each stage is accumulated apart and added in f32, as the tensor cores keep about 14 bits.

A warpgroup waits for its own MMAs, so the tensor cores stay busy only while another warpgroup has some in flight.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import product

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from quackc.families.gemm.plan import Plan, SmemOperand
from quackc.kernels.common import numbers
from quackc.kernels.common.internals import ptx, vector_of
from quackc.kernels.gemm import block_scales, pipeline
from quackc.kernels.gemm.cta import Cta
from quackc.kernels.gemm.epilogue import fragment
from quackc.kernels.gemm.epilogue.fragment import Accumulators
from quackc.kernels.gemm.mma import wgmma
from quackc.kernels.gemm.pipeline import State
from quackc.kernels.gemm.work import Work

MMA_K = 32
# A descriptor's upper word: 1024 bytes from one group of eight rows to the next, and the 128-byte swizzle.
LAYOUT = 1024 // 16 | 1 << 30

Group = tuple[int, int]  # a stage's MMAs that are awaited together: their row tile, and their first column


def multiply(
    cta: Cta, work: Work, state: State, prefetches: Sequence[Callable[[], None]]
) -> tuple[Accumulators, State]:
    return wgmma.interleave(cta, work, prefetches, partial(_run, cta), fragment.zeros(cta.plan), state)


def collect(cta: Cta, work: Work, acc: Accumulators, state: State) -> Accumulators:
    return acc


@cute.jit
def _run(cta: Cta, acc: Accumulators, state: State, first: Int32, end: Int32) -> tuple[Accumulators, State]:
    for _ in cutlass.range(first, end, unroll=1):
        acc = _add_stage(cta, acc, state)
        state = pipeline.advance(cta, state)
    return acc, state


def _add_stage(cta: Cta, acc: Accumulators, state: State) -> Accumulators:
    plan, acc = cta.plan, [list(row_tile) for row_tile in acc]
    pipeline.wait_until_full(cta, state)
    products: list[Float32] = []
    load = cache(partial(block_scales.factors, cta, state.stage, width=plan.promoted_columns))
    # Loads are slow beside MMAs, so all start at once, unless a scale for each column leaves no registers for that.
    for group in groups(plan) if plan.scales and plan.scales[1].granule > 1 else ():
        load(*group)
    for group in groups(plan):
        factors = load(*group)
        for k in range(0, plan.tile_k, MMA_K):
            products = issue(cta, state.stage, group, k, products)
        if group == groups(plan)[-1]:
            pipeline.release_for_thread(cta, state.stage, Boolean(True))
        promote(cta, state.stage, group, acc, products, factors)
    return acc


def groups(plan: Plan) -> list[Group]:
    return list(product(range(plan.row_tiles), range(0, plan.columns.extent, plan.promoted_columns)))


def issue(cta: Cta, stage: Int32, group: Group, k: int, products: list[Float32]) -> list[Float32]:
    """One MMA. Even a group's first takes the registers of `products`, or ptxas gives it fresh ones, and spills."""
    plan, count, (row_tile, first) = cta.plan, cta.plan.promoted_columns // 2, group
    types = f"f32.{plan.rows.matrix.dtype}.{plan.columns.matrix.dtype}"
    mma = f"m64n{plan.promoted_columns}k{MMA_K}.{types} {vector_of(0, count)}"
    text = (
        "wgmma.fence.sync.aligned; " * (k == 0)
        + f"add.u32 r, ${count}, {k // 16}; mov.b64 rows, {{r, {LAYOUT}}}; "
        + f"add.u32 c, ${count + 1}, {k // 16}; mov.b64 columns, {{c, {LAYOUT}}}; "
        + f"wgmma.mma_async.sync.aligned.{mma}, rows, columns, {int(k > 0)}, 1, 1; "
        + "wgmma.commit_group.sync.aligned; " * (k + MMA_K == plan.tile_k)
    )
    row = (cta.warpgroup + row_tile * plan.warpgroups) * wgmma.MMA_ROWS
    starts = _start(cta, plan.rows, stage, row), _start(cta, plan.columns, stage, first)
    scoped = f"{{ .reg .b32 r, c; .reg .b64 rows, columns; {text} }}"
    return ptx(scoped, *starts, returns=[Float32] * count, over=products)


def promote(
    cta: Cta, stage: Int32, group: Group, acc: Accumulators, products: list[Float32], factors: block_scales.Factors
) -> None:
    """Wait for a group's MMAs, and add their products to `acc`."""
    warpgroup.wait_group(0)
    if group == groups(cta.plan)[-1]:
        pipeline.release_for_warp(cta, stage, Boolean(True))
    row_tile, first = group
    place = slice(first // 2, (first + cta.plan.promoted_columns) // 2)
    acc[row_tile][place] = map(numbers.accumulate, acc[row_tile][place], products, factors)


def _start(cta: Cta, operand: SmemOperand, stage: Int32, row: Int32 | int) -> Int32:
    """A descriptor's lower word: the address within this CTA's shared memory, in units of 16 bytes."""
    return ((cta.shared & 0x3FFFF) >> 4) + operand.offset // 16 + stage * (operand.stage_bytes // 16) + row * 8

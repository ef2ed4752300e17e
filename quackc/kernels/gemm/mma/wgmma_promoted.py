"""WGMMA with FP8 promotion: each stage is accumulated apart and added in f32, as the tensor cores keep about 14 bits.

A warpgroup waits for its own MMAs, so the tensor cores stay busy only while another warpgroup has some in flight.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import product

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass.cute import arch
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
    for mma in mmas(plan) if plan.scales and plan.scales[1].granule > 1 else ():
        load(*mma)
    for row_tile, first in mmas(plan):
        factors = load(row_tile, first)
        products = issue(cta, state.stage, row_tile, first, products)
        warpgroup.wait_group(0)
        if (row_tile, first) == mmas(plan)[-1]:
            release(cta, state.stage)
        place = slice(first // 2, (first + plan.promoted_columns) // 2)
        acc[row_tile][place] = map(numbers.accumulate, acc[row_tile][place], products, factors)
    return acc


def release(cta: Cta, stage: Int32) -> None:
    """One lane frees the stage for the whole warp, so every lane must have read its scales."""
    if cta.plan.scales:
        arch.sync_warp()
    pipeline.release(cta, stage, Boolean(True))


def mmas(plan: Plan) -> list[tuple[int, int]]:
    """The row tile and the first column of each that a stage takes."""
    return list(product(range(plan.row_tiles), range(0, plan.columns.extent, plan.promoted_columns)))


def issue(cta: Cta, stage: Int32, row_tile: int, first: int, spent: list[Float32]) -> list[Float32]:
    """The results come with `wait_group`. They take the `spent` registers, or ptxas gives fresh ones, and spills."""
    plan, count = cta.plan, cta.plan.promoted_columns // 2
    types = f"f32.{plan.rows.matrix.dtype}.{plan.columns.matrix.dtype}"
    mma = f"m64n{plan.promoted_columns}k{MMA_K}.{types} {vector_of(0, count)}"
    text = "{ .reg .b32 r, c; .reg .b64 rows, columns; wgmma.fence.sync.aligned; "
    for k in range(0, plan.tile_k, MMA_K):
        text += (
            f"add.u32 r, ${count}, {k // 16}; mov.b64 rows, {{r, {LAYOUT}}}; "
            f"add.u32 c, ${count + 1}, {k // 16}; mov.b64 columns, {{c, {LAYOUT}}}; "
            f"wgmma.mma_async.sync.aligned.{mma}, rows, columns, {int(k > 0)}, 1, 1; "
        )
    row = (cta.warpgroup + row_tile * plan.warpgroups) * wgmma.MMA_ROWS
    starts = _start(cta, plan.rows, stage, row), _start(cta, plan.columns, stage, first)
    return ptx(text + "wgmma.commit_group.sync.aligned; }", *starts, returns=[Float32] * count, over=spent)


def _start(cta: Cta, operand: SmemOperand, stage: Int32, row: Int32 | int) -> Int32:
    """A descriptor's lower word: the address within this CTA's shared memory, in units of 16 bytes."""
    return ((cta.shared & 0x3FFFF) >> 4) + operand.offset // 16 + stage * (operand.stage_bytes // 16) + row * 8

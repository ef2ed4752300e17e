"""Promoted WGMMA that awaits the next stage, and reads its scales, while this one's last MMAs run.

Two warpgroups keep the tensor cores busy only if each is back within the 256 cycles that the other's MMAs take.
Here nothing but the additions lies between one group of MMAs and the next.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from quackc.families.gemm.plan import ROW_TILE, Scales
from quackc.kernels.common import barriers, numbers
from quackc.kernels.common.internals import ptx
from quackc.kernels.gemm import block_scales, pipeline
from quackc.kernels.gemm.cta import Cta
from quackc.kernels.gemm.epilogue import fragment
from quackc.kernels.gemm.epilogue.fragment import Accumulators
from quackc.kernels.gemm.mma import wgmma, wgmma_promoted
from quackc.kernels.gemm.pipeline import State
from quackc.kernels.gemm.work import Work

StageScales = list[list[Float32]]  # those of a thread's rows, and those of the columns; empty without block scales

collect = wgmma_promoted.collect


def multiply(
    cta: Cta, work: Work, state: State, prefetches: Sequence[Callable[[], None]]
) -> tuple[Accumulators, State]:
    return wgmma.interleave(cta, work, prefetches, partial(_run, cta), fragment.zeros(cta.plan), state)


@cute.jit
def _run(cta: Cta, acc: Accumulators, state: State, first: Int32, end: Int32) -> tuple[Accumulators, State]:
    scales = _await_stage(cta, state, first < end)
    for step in cutlass.range(first, end, unroll=1):
        following = pipeline.advance(cta, state)
        acc, scales = _add_stage(cta, acc, state, scales, partial(_await_stage, cta, following, step + 1 < end))
        state = following
    return acc, state


def _await_stage(cta: Cta, state: State, exists: Boolean) -> StageScales:
    plan = cta.plan
    barriers.wait_if(pipeline.full_barrier(cta, state.stage), pipeline.parity(cta, state), exists)
    if not plan.scales:
        return []

    def load(scales: Scales, index: Int32 | int) -> Float32:
        address = block_scales.place(cta, scales, pipeline.slot(cta, state), index)
        return ptx("@$2 ld.shared.f32 $0, [$1];", address, exists, returns=[Float32])[0]

    (rows, columns), row = plan.scales, fragment.thread_origin(cta)[0]
    firsts = [row + fragment.row_tile_index(cta, row_tile) * ROW_TILE for row_tile in range(plan.row_tiles)]
    by_row = [load(rows, first + down) for first in firsts for down in (0, 8)]
    return [by_row, [load(columns, index) for index in range(columns.count)]]


def _add_stage(
    cta: Cta, acc: Accumulators, state: State, scales: StageScales, await_next: Callable[[], StageScales]
) -> tuple[Accumulators, StageScales]:
    plan, acc, mmas = cta.plan, [list(row_tile) for row_tile in acc], wgmma_promoted.mmas(cta.plan)
    products: list[Float32] = []
    for row_tile, first in mmas:
        products = wgmma_promoted.issue(cta, state.stage, row_tile, first, products)
        factors = _factors(cta, scales, row_tile, first)
        if is_last := (row_tile, first) == mmas[-1]:
            following = await_next()
        warpgroup.wait_group(0)
        if is_last:
            wgmma_promoted.release(cta, state.stage)
        place = slice(first // 2, (first + plan.promoted_columns) // 2)
        acc[row_tile][place] = map(numbers.accumulate, acc[row_tile][place], products, factors)
    return acc, following


def _factors(cta: Cta, scales: StageScales, row_tile: int, first: int) -> block_scales.Factors:
    plan, places = cta.plan, fragment.offsets(cta.plan.promoted_columns)
    if not scales:
        return [None] * len(places)

    @cache
    def product(row: int, column: int) -> Float32:
        """Not pure, so that it stays ahead of the wait."""
        return ptx("mul.rn.f32 $0, $1, $2;", scales[0][row], scales[1][column], returns=[Float32])[0]

    return [product(2 * row_tile + down // 8, (first + across) // plan.scales[1].granule) for down, across in places]

"""Promoted WGMMA that tests for the next stage, and reads its scales, while this one's last MMAs run.

Two warpgroups keep the tensor cores busy only if each is back within the 256 cycles that the other's MMAs take, and
the additions take about 190 of those. So nothing else lies between two groups of MMAs, if the ring keeps up. An
instruction after a group's last MMA can be late too: a loop that branches there is slower, and so is a blocking wait.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial

from cutlass import Boolean, Float32, Int32, cute

from quackc.families.gemm.plan import ROW_TILE, Scales
from quackc.kernels.common import barriers
from quackc.kernels.common.internals import ptx
from quackc.kernels.gemm import block_scales, pipeline
from quackc.kernels.gemm.cta import Cta
from quackc.kernels.gemm.epilogue import fragment
from quackc.kernels.gemm.epilogue.fragment import Accumulators
from quackc.kernels.gemm.mma import wgmma, wgmma_promoted
from quackc.kernels.gemm.pipeline import State
from quackc.kernels.gemm.work import Work, k_steps

TEST_AFTER = 2  # of the last group's four MMAs: sooner, the stage is often not there, and later the answer is late

StageScales = list[list[Float32]]  # those of a thread's rows, and those of the columns; empty without block scales

collect = wgmma_promoted.collect


def multiply(
    cta: Cta, work: Work, state: State, prefetches: Sequence[Callable[[], None]]
) -> tuple[Accumulators, State]:
    if prefetches:
        return wgmma.interleave(cta, work, prefetches, partial(_run, cta, work), fragment.zeros(cta.plan), state)
    return _run_all(cta, work, state, k_steps(work, cta.plan.tile_k))


@cute.jit
def _run_all(cta: Cta, work: Work, state: State, steps: Int32) -> tuple[Accumulators, State]:
    acc = fragment.zeros(cta.plan)
    if steps > 0:
        acc, state = _run(cta, work, acc, state, Int32(0), steps)
    else:
        acc = _opaque_zeros(cta)
    return acc, state


def _opaque_zeros(cta: Cta) -> Accumulators:
    """ptxas would set plain ones ahead of the branch, and so clear every tile's accumulators twice."""
    return [
        [ptx("mov.b32 $0, $1;", cta.opaque_zero, returns=[Float32])[0] for _ in row_tile]
        for row_tile in fragment.zeros(cta.plan)
    ]


@cute.jit
def _run(cta: Cta, work: Work, acc: Accumulators, state: State, step: Int32, end: Int32) -> tuple[Accumulators, State]:
    """The inner loop lasts for as long as no stage has to be awaited."""
    while step < end:
        pipeline.wait_until_full(cta, state)
        scales, goes_on = _load_scales(cta, work, state, Boolean(True)), Boolean(True)
        while goes_on:
            following, step = pipeline.advance(cta, state), step + 1
            acc, scales, is_full = _add_stage(cta, work, acc, scales, state.stage, following)
            state, goes_on = following, is_full & (step < end)
    return acc, state


def _load_scales(cta: Cta, work: Work, state: State, is_full: Boolean) -> StageScales:
    plan = cta.plan
    if not plan.scales:
        return []

    def load(scales: Scales, index: Int32 | int) -> Float32:
        address = block_scales.place(cta, scales, pipeline.slot(cta, state), index)
        return ptx("@$2 ld.shared.f32 $0, [$1];", address, is_full, returns=[Float32])[0]

    (rows, columns), row = plan.scales, cta.loader.first_entry(work) + fragment.thread_origin(cta)[0]
    firsts = [row + fragment.row_tile_index(cta, row_tile) * ROW_TILE for row_tile in range(plan.row_tiles)]
    by_row = [load(rows, first + down) for first in firsts for down in (0, 8)]
    return [by_row, [load(columns, index) for index in range(columns.count)]]


def _add_stage(
    cta: Cta, work: Work, acc: Accumulators, scales: StageScales, stage: Int32, following: State
) -> tuple[Accumulators, StageScales, Boolean]:
    """Returns whether the following stage is full too, and if so its scales."""
    acc, groups = [list(row_tile) for row_tile in acc], wgmma_promoted.groups(cta.plan)
    products: list[Float32] = []
    for group in groups:
        is_last = group == groups[-1]
        for issued, k in enumerate(range(0, cta.plan.tile_k, wgmma_promoted.MMA_K), 1):
            products = wgmma_promoted.issue(cta, stage, group, k, products)
            if issued == 1:
                factors = _factors(cta, scales, *group)
            if is_last and issued == TEST_AFTER:
                is_full = barriers.is_over(pipeline.full_barrier(cta, following.stage), pipeline.parity(cta, following))
            if is_last and issued == 1:
                pipeline.release_for_thread(cta, stage, Boolean(True))
        if is_last:
            following_scales = _load_scales(cta, work, following, is_full)
        wgmma_promoted.promote(cta, stage, group, acc, products, factors)
    return acc, following_scales, is_full


def _factors(cta: Cta, scales: StageScales, row_tile: int, first: int) -> block_scales.Factors:
    plan, places = cta.plan, fragment.offsets(cta.plan.promoted_columns)
    if not scales:
        return [None] * len(places)

    @cache
    def product(row: int, column: int) -> Float32:
        """Not pure, so that it stays ahead of the wait."""
        return ptx("mul.rn.f32 $0, $1, $2;", scales[0][row], scales[1][column], returns=[Float32])[0]

    return [product(2 * row_tile + down // 8, (first + across) // plan.scales[1].granule) for down, across in places]

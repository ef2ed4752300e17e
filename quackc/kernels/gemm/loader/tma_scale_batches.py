"""The producer's loader where a second warp copies block scales, for several stages at once and ahead of their turn.

A stage that waits for its own scales costs an H100's tensor cores 8% of their time. One copy covers a few rows by a
few blocks of K, and so touches few cache lines, whichever axis of the scales is contiguous.
"""

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from quackc.families.gemm.plan import LAPS
from quackc.families.gemm.problem import SCALE_BLOCK
from quackc.kernels.common import barriers, memory
from quackc.kernels.common.integers import divide, opaque, select
from quackc.kernels.gemm import block_scales, pipeline
from quackc.kernels.gemm.block_scales import Source
from quackc.kernels.gemm.cta import Cta
from quackc.kernels.gemm.loader import tma as dense
from quackc.kernels.gemm.pipeline import State
from quackc.kernels.gemm.work import Work, k_steps

BLOCKS, ROWS = 4, 8  # of one copy by a warp
LEAD = 3  # stages. It writes up to 6 ahead of an empty stage, and even a ring of two has slots for that

load_weights, load_weights_early = dense.load_weights, dense.load_weights_early


@cute.jit
def load_tiles(cta: Cta, work: Work, state: State, early_stages: Int32) -> State:
    if cta.issues_tma:
        state = dense.fill(cta, work, state, early_stages, by_tma=True, by_threads=False)
    else:
        state = _fill(cta, work, state)
    return state


@cute.jit
def _fill(cta: Cta, work: Work, state: State) -> State:
    sources = _locate(cta, work)
    for step in cutlass.range(k_steps(work, SCALE_BLOCK), unroll=1):
        # Ahead of the wait, or ptxas may address it by a negative offset, and racecheck then misses the arrival.
        full = pipeline.full_barrier(cta, state.stage)
        pipeline.wait_until_empty(cta, state)
        if (step == 0) | (divide(step + LEAD, BLOCKS)[1] == 0):
            _copy(cta, work, sources, step, state, select(step == 0, Int32(0), Int32(LEAD)))
        if divide(step, BLOCKS)[1] == 0:
            block_scales.arrive(cta, full)
        else:  # its scales came with an earlier stage, for which every consumer has waited
            barriers.arrive_for(full, cta.plan.copy_threads, cta.lane == 0)
        state = pipeline.advance(cta, state)
    return state


def _locate(cta: Cta, work: Work) -> list[Source]:
    """The lane's first row of A, and each of its entries of B."""
    (rows, columns), index = cta.plan.scales, divide(cta.lane, BLOCKS)[0]
    by_column = [block_scales.source(cta, columns, work, index + first) for first in range(0, columns.count, ROWS)]
    return [block_scales.source(cta, rows, work, index), *by_column]


def _copy(cta: Cta, work: Work, sources: list[Source], step: Int32, state: State, lead: Int32) -> None:
    """A row past the group's end keeps what its slot held, and its results are never stored."""
    plan, (rows, columns) = cta.plan, cta.plan.scales
    index, ahead = divide(cta.lane, BLOCKS)
    k = work.k_begin + (step + lead + ahead) * SCALE_BLOCK
    exists, block = k < work.k_end, Int64(divide(k, SCALE_BLOCK)[0])
    slot = divide(pipeline.slot(cta, state) + lead + ahead, LAPS * plan.stages)[1]

    room = select(exists, work.m_end - work.m_begin - index, Int32(0))
    address = sources[0].address + block * cta.parameters["a_scale.block_stride"] * 4
    target = block_scales.place(cta, rows, slot, index)
    for first in range(0, rows.count, ROWS):
        memory.copy_word_async(target + first * 4, address, Boolean(True), room > first)
        address = opaque(address + cta.parameters["a_scale.stride"] * (4 * ROWS))
    along_k = block * cta.parameters["b_scale.block_stride"] * block_scales.scale_bytes(cta, columns)
    for first, (address, live) in zip(range(0, columns.count, ROWS), sources[1:], strict=True):
        target, wanted = block_scales.place(cta, columns, slot, index + first), exists & (index < columns.count - first)
        block_scales.copier(cta, columns)(target, address + along_k, live, wanted)

"""The producer's loader where a second warp copies block scales, for several stages at once and ahead of their turn.

A stage that waits for its own scales costs an H100's tensor cores 8% of their time. One copy covers a few rows by a
few blocks of K, and so touches few cache lines, whichever axis of the scales is contiguous. Copies of single words
still cost 3%, so A's scales come in vectors where they can.
"""

from typing import NamedTuple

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
VECTOR_ROWS = memory.VECTOR_BYTES // 4
LEAD = 3  # stages. It writes up to 6 ahead of an empty stage, and even a ring of two has slots for that

load_weights, load_weights_early = dense.load_weights, dense.load_weights_early


@cute.jit
def load_tiles(cta: Cta, work: Work, state: State, early_stages: Int32) -> State:
    if cta.issues_tma:
        state = dense.fill(cta, work, state, early_stages, by_tma=True, by_threads=False)
    else:
        state = _fill(cta, work, state)
    return state


def first_entry(work: Work) -> Int32:
    """Where the tile's first row lies in a slot, which starts with a whole vector and has room for one more."""
    return work.m_begin & VECTOR_ROWS - 1


@cute.jit
def _fill(cta: Cta, work: Work, state: State) -> State:
    sources = _locate(cta, work)
    in_vectors = sources[0].live & _lie_in_vectors(cta, work)
    for step in cutlass.range(k_steps(work, SCALE_BLOCK), unroll=1):
        # Ahead of the wait, or ptxas may address it by a negative offset, and racecheck then misses the arrival.
        full = pipeline.full_barrier(cta, state.stage)
        pipeline.wait_until_empty(cta, state)
        if (step == 0) | (divide(step + LEAD, BLOCKS)[1] == 0):
            lead = select(step == 0, Int32(0), Int32(LEAD))
            first_step, first_slot = step + lead, pipeline.slot(cta, state) + lead
            if in_vectors:
                _copy_row_vectors(cta, work, sources[0], first_step, first_slot)
            else:
                _copy_rows(cta, work, sources[0], first_step, first_slot)
            _copy_columns(cta, work, sources[1:], first_step, first_slot)
        if divide(step, BLOCKS)[1] == 0:
            block_scales.arrive(cta, full)
        else:  # its scales came with an earlier stage, for which every consumer has waited
            barriers.arrive_for(full, cta.plan.copy_threads, cta.lane == 0)
        state = pipeline.advance(cta, state)
    return state


def _locate(cta: Cta, work: Work) -> list[Source]:
    """The tile's first row of A, and each of the lane's entries of B."""
    (rows, columns), index = cta.plan.scales, divide(cta.lane, BLOCKS)[0]
    by_column = [block_scales.source(cta, columns, work, index + first) for first in range(0, columns.count, ROWS)]
    return [block_scales.source(cta, rows, work, Int32(0)), *by_column]


def _lie_in_vectors(cta: Cta, work: Work) -> Boolean:
    """Whether A's scales have M contiguous and aligned, and the vector with the tile's last row is all there."""
    parameters, (rows, _) = cta.parameters, cta.plan.scales
    strides = parameters["a_scale.block_stride"]
    if cta.plan.operands[0].matrix.stacked:
        strides |= parameters["a_scale.batch_stride"]
    is_aligned = Int32(parameters["a_scale.address"] | strides * 4) & memory.VECTOR_BYTES - 1 == 0
    is_whole = cutlass.min(work.m_end - work.m_begin, rows.count) <= (parameters["m"] & -VECTOR_ROWS) - work.m_begin
    return (parameters["a_scale.stride"] == 1) & is_aligned & is_whole


class _Block(NamedTuple):
    """The one of a batch that a lane copies from."""

    exists: Boolean
    index: Int64
    slot: Int32


def _block(cta: Cta, work: Work, step: Int32, slot: Int32, ahead: Int32) -> _Block:
    k = work.k_begin + (step + ahead) * SCALE_BLOCK
    return _Block(k < work.k_end, Int64(divide(k, SCALE_BLOCK)[0]), divide(slot + ahead, LAPS * cta.plan.stages)[1])


def _copy_rows(cta: Cta, work: Work, source: Source, step: Int32, slot: Int32) -> None:
    """A row past the group's end keeps what its slot held, and its results are never stored."""
    (rows, _), (index, ahead) = cta.plan.scales, divide(cta.lane, BLOCKS)
    block, stride = _block(cta, work, step, slot, ahead), cta.parameters["a_scale.stride"]
    room = select(block.exists, work.m_end - work.m_begin - index, Int32(0))
    address = source.address + (block.index * cta.parameters["a_scale.block_stride"] + Int64(index) * stride) * 4
    target = block_scales.place(cta, rows, block.slot, first_entry(work) + index)
    for first in range(0, rows.count, ROWS):
        memory.copy_word_async(target + first * 4, address, Boolean(True), room > first)
        address = opaque(address + stride * (4 * ROWS))


def _copy_row_vectors(cta: Cta, work: Work, source: Source, step: Int32, slot: Int32) -> None:
    """Eight neighbouring lanes take a cache line."""
    (rows, _), (ahead, vector) = cta.plan.scales, divide(cta.lane, ROWS)
    block, row = _block(cta, work, step, slot, ahead), vector * VECTOR_ROWS - first_entry(work)
    room = select(block.exists, cutlass.min(work.m_end - work.m_begin, rows.count) - row, Int32(0))
    address = source.address + (block.index * cta.parameters["a_scale.block_stride"] + Int64(row)) * 4
    target = block_scales.place(cta, rows, block.slot, vector * VECTOR_ROWS)
    for first in range(0, rows.count + 1, ROWS * VECTOR_ROWS):
        memory.stream_async(target + first * 4, address + first * 4, Boolean(True), room > first, ahead=False)


def _copy_columns(cta: Cta, work: Work, sources: list[Source], step: Int32, slot: Int32) -> None:
    (_, columns), (index, ahead) = cta.plan.scales, divide(cta.lane, BLOCKS)
    block = _block(cta, work, step, slot, ahead)
    along_k = block.index * cta.parameters["b_scale.block_stride"] * block_scales.scale_bytes(cta, columns)
    for first, (address, live) in zip(range(0, columns.count, ROWS), sources, strict=True):
        target = block_scales.place(cta, columns, block.slot, index + first)
        block_scales.copier(cta, columns)(
            target, address + along_k, live, block.exists & (index < columns.count - first)
        )

"""A warpgroup fills a stage itself, in the layout that TMA would give it, where TMA cannot reach."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from quackc.families.gemm.plan import WARPGROUP, Feed
from quackc.kernels.common import memory
from quackc.kernels.common.integers import clamp, divide, select
from quackc.kernels.gemm.block import Block
from quackc.kernels.gemm.schedule.work import Work, begin, end


class _Vector(NamedTuple):
    """Sixteen bytes of a stage, and how many of them exist in the tensor."""

    target: Int32
    source: Int64
    size: Int32


def copy_aligned(block: Block, feed: Feed, work: Work, k: Int32, stage: Int32) -> None:
    """Start the copies; the caller waits for them."""
    # Listing them first puts every load of an index ahead of the first copy that waits for one.
    for vector in [found for turn in range(_turns(feed)) for found in _vectors(block, feed, work, k, stage, turn)]:
        memory.copy_async(*vector)


def copy_unaligned(block: Block, feed: Feed, work: Work, k: Int32, stage: Int32) -> None:
    _repeat(_turns(feed), partial(_copy_elements, block, feed, work, k, stage))


@cute.jit
def _repeat(count: int, body: Callable[[Int32], None]) -> None:
    for turn in cutlass.range(count, unroll=2):
        body(turn)


def _copy_elements(block: Block, feed: Feed, work: Work, k: Int32, stage: Int32, turn: Int32) -> None:
    for target, source, size in _vectors(block, feed, work, k, stage, turn):
        halves = [memory.load_global(source + byte, 2, size > byte) for byte in range(0, memory.VECTOR_BYTES, 2)]
        memory.store_shared(target, [low | high << 16 for low, high in zip(halves[::2], halves[1::2], strict=True)])


def _rows_a_turn(feed: Feed) -> int:
    return WARPGROUP * memory.VECTOR_BYTES // feed.box.pitch


def _turns(feed: Feed) -> int:
    assert feed.sharers == 1 and feed.box.outer % _rows_a_turn(feed) == 0
    return feed.box.outer // _rows_a_turn(feed)


def _vectors(block: Block, feed: Feed, work: Work, k: Int32, stage: Int32, turn: Int32 | int) -> list[_Vector]:
    """This thread's vector in each panel."""
    matrix, pitch = feed.matrix, feed.box.pitch
    origin = {feed.axis: begin(work, feed.axis), "k": k}
    row, vector = divide(block.warpgroup_thread, pitch // memory.VECTOR_BYTES)
    byte = vector * memory.VECTOR_BYTES
    target = block.shared + feed.offset + stage * feed.stage_bytes + memory.swizzled(row, byte, pitch)
    target += turn * (_rows_a_turn(feed) * pitch)

    row += origin[matrix.outer] + turn * _rows_a_turn(feed)
    live = row < end(work, matrix.outer)
    if block.plan.problem.gather and feed.axis == "m":
        row = memory.load_global(block.parameters["a_idx"] + Int64(row) * 4, 4, live, -1)
        live = Uint32(row) < Uint32(block.parameters["source"])

    vectors = []
    scale, elements = matrix.scale(matrix.inner), memory.VECTOR_BYTES // matrix.element_bytes
    for half, first, offset in feed.pieces():
        column = origin[matrix.inner] * scale + vector * elements + first
        size = clamp(end(work, matrix.inner) * scale - column, 0, elements) * matrix.element_bytes
        source = block.row_address(matrix, work.batch, half, row) + Int64(column) * matrix.element_bytes
        vectors.append(_Vector(target + offset, source, select(live, size, Int32(0))))
    return vectors

"""mma.sync over a ring of stages that the same four warps fill."""

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute import arch

from quackc.families.gemm.plan import STRIP_ROWS, Feed
from quackc.kernels.common import memory
from quackc.kernels.common.integers import divide
from quackc.kernels.common.internals import operands, ptx
from quackc.kernels.gemm import thread_copy
from quackc.kernels.gemm.block import Block
from quackc.kernels.gemm.schedule.work import Work, k_steps

MMA_K = 16


@cute.jit
def multiply(block: Block, work: Work) -> list[list[Float32]]:
    plan = block.plan
    steps, ahead = k_steps(work, plan.tile_k), plan.stages - 1
    arch.barrier()  # the previous tile's last stage may still be being read
    for step in cutlass.range(ahead, unroll=1):
        _fill(block, work, step, steps)
    sums = _zeros(block)
    for step in cutlass.range(steps, unroll=1):
        arch.cp_async_wait_group(ahead - 1)
        arch.barrier()  # this step's stage is whole, and nobody still reads the one about to be filled
        _fill(block, work, step + ahead, steps)
        sums = _accumulate(block, sums, divide(step, plan.stages)[1])
    return sums


def _zeros(block: Block) -> list[list[Float32]]:
    return [[Float32(0) for _ in range(block.plan.columns.extent // 2)] for _ in range(block.plan.strips)]


@cute.jit
def _fill(block: Block, work: Work, step: Int32, steps: Int32) -> None:
    plan = block.plan
    k, stage = work.k_begin + step * plan.tile_k, divide(step, plan.stages)[1]
    if step < steps:
        _fill_feed(block, plan.rows, work, k, stage)
        _fill_feed(block, plan.columns, work, k, stage)
    arch.cp_async_commit_group()


@cute.jit
def _fill_feed(block: Block, feed: Feed, work: Work, k: Int32, stage: Int32) -> None:
    if block.parameters[feed.matrix.name + ".aligned"] != 0:
        thread_copy.copy_aligned(block, feed, work, k, stage)
    else:
        thread_copy.copy_unaligned(block, feed, work, k, stage)


def _accumulate(block: Block, sums: list[list[Float32]], stage: Int32) -> list[list[Float32]]:
    plan, dtype = block.plan, block.plan.problem.a.dtype
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{dtype}.{dtype}.f32 " + ", ".join(
        operands(first, count) for first, count in ((0, 4), (4, 4), (8, 2), (10, 4))
    )
    # Which quarter of a 16x16 piece each group of eight lanes points at; mma.sync orders A's and B's differently.
    odd, upper = block.lane & 8, block.lane >> 1 & 8
    sums = [list(strip) for strip in sums]
    for k in range(0, plan.tile_k, MMA_K):
        rows = [
            _fragment(block, plan.rows, stage, (strip * plan.tile_warps + block.warp) * STRIP_ROWS + odd, k + upper)
            for strip in range(plan.strips)
        ]
        for column in range(0, plan.columns.extent, 16):
            pair = _fragment(block, plan.columns, stage, column + upper, k + odd)
            for strip, row_words in zip(sums, rows, strict=True):
                for side in 0, 1:
                    place = slice(column // 2 + 4 * side, column // 2 + 4 * side + 4)
                    inputs = (*row_words, *pair[2 * side : 2 * side + 2], *strip[place])
                    strip[place] = ptx(f"{text};", *inputs, returns=[Float32] * 4)
    return sums


def _fragment(block: Block, feed: Feed, stage: Int32, index: Int32, k: Int32) -> list[Int32]:
    """Four 8x8 matrices; each lane says where the one that it points at starts."""
    outer, inner = (index, k) if feed.k_major else (k, index)
    panel, inner = divide(inner, feed.box.inner)
    offset = memory.swizzled(outer + (block.lane & 7), inner * feed.matrix.element_bytes, feed.box.pitch)
    address = block.shared + feed.offset + stage * feed.stage_bytes + panel * feed.panel_bytes + offset
    return memory.load_matrices(address, 4, transposed=not feed.k_major)

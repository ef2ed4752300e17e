"""Two warpgroups take tiles in turn, so that one's epilogue runs beside the other's MMAs.

The turn also keeps a warpgroup from waiting on a stage more than a lap ahead, which a phase bit
could not tell from the current lap.
"""

from cutlass import Int32, cute

from quackc.kernels.common import barriers
from quackc.kernels.gemm.block import Block
from quackc.kernels.gemm.schedule import scheduler
from quackc.kernels.gemm.schedule.work import Work, k_steps
from quackc.kernels.gemm.sm90 import ring


def initialise(block: Block) -> None:
    for warpgroup in 0, 1:
        barriers.initialise(block.barrier(block.plan.barriers.turn, warpgroup), block.plan.tile_warps)


def wait_for_turn(block: Block, tiles_done: Int32) -> None:
    """Warpgroup 0 starts with the turn."""
    barriers.wait(block.barrier(block.plan.barriers.turn, block.warpgroup), (tiles_done + block.warpgroup + 1) & 1)


def pass_turn(block: Block) -> None:
    barriers.arrive(block.barrier(block.plan.barriers.turn, block.warpgroup ^ 1), block.lane == 0)


@cute.jit
def skip(block: Block, work: Work, slot: ring.Slot) -> tuple[Work, ring.Slot]:
    """Step over the other warpgroup's tile."""
    if work.valid:
        slot = ring.skip_slots(block, slot, k_steps(work, block.plan.tile_k))
        work = scheduler.next_work(block, work)
    return work, slot

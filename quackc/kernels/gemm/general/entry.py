"""The general GEMM: four warps that load, multiply and store, whatever the operands' alignment."""

from typing import Any

from cutlass import Int32, cute
from cutlass.cute import arch

from quackc.families.gemm.plan import Plan
from quackc.kernels.gemm.block import Block
from quackc.kernels.gemm.epilogue import finish, fragment, vectors
from quackc.kernels.gemm.general import mainloop
from quackc.kernels.gemm.schedule import scheduler


@cute.jit
def gemm(plan: Plan, parameters: dict[str, Any]) -> None:
    block = Block.here(plan, parameters)
    arch.griddepcontrol_wait()
    arch.griddepcontrol_launch_dependents()
    work, tiles_done = scheduler.first_work(block), Int32(0)
    while work.valid:
        prefetched = vectors.prefetch(block, work)
        sums = mainloop.multiply(block, work)
        vectors.share(block, prefetched)
        finish.finish(block, work, fragment.held(sums), prefetched, tiles_done)
        work, tiles_done = scheduler.next_work(block, work), tiles_done + 1

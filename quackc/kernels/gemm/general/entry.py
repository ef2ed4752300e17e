"""The general GEMM: four warps that load, multiply and store, whatever the operands' alignment."""

from typing import Any

from cutlass import cute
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
    work = scheduler.first_work(block)
    while work.valid:
        operands = finish.Operands(vectors.prefetch(block, work), None)
        sums = mainloop.multiply(block, work)
        vectors.share(block, operands.vectors)
        finish.finish(block, work, fragment.held(sums), operands)
        work = scheduler.next_work(block, work)

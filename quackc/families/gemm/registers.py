"""How a block's registers are shared out, and how large an accumulator they leave room for."""

from quackc.families.gemm.plan import Plan
from quackc.families.gemm.problem import Problem

MOST_REGISTERS = 255


def register_split(problem: Problem, warpgroups: int) -> tuple[int, int] | None:
    """A producer's and a consumer's registers. They add up to what the block is launched with."""
    if warpgroups == 1:
        return None
    if warpgroups == 2:
        return (56, 224) if problem.gather else (40, 232) if problem.grouped else (24, 240)
    return (56, 152) if problem.gather else (32, 160)


def most_accumulators(plan: Plan) -> int:
    """A spill fails the build, so the reserve errs on the large side."""
    available = plan.registers[1] if plan.registers else MOST_REGISTERS
    return available - 24

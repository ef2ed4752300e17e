"""How a block's registers are shared out, and how large an accumulator they leave room for.

A spill fails the build, so the reserves here, found by compiling, err on the large side.
"""

from quackc.families.gemm.plan import WARPGROUP, Plan

REGISTER_FILE = 65536
MOST_REGISTERS = 255
FEW_SUMS = 32
MOST_HELD_LAPS = 3  # each costs a copy of the mainloop


def register_split(plan: Plan) -> tuple[int, int] | None:
    """A producer's and a consumer's registers. They add up to what the block is launched with."""
    problem = plan.problem
    if plan.warpgroups == 1 or (plan.warpgroups == 2 and plan.sums <= FEW_SUMS):
        return None  # and a block that asks for few leaves room on the SM for the next kernel's
    if plan.warpgroups == 3:
        return (80, 144) if problem.gather else (56, 152)
    if problem.gather:
        return 72, 216
    return (24, 240) if plan.sums >= 192 and not problem.grouped and plan.split_k == 1 else (40, 232)


def held_laps(plan: Plan) -> int:
    """Only a cooperative block needs them: ping-pong hides its epilogue's waits behind the other warpgroup."""
    if plan.schedule != "cooperative" or plan.split_k > 1 or not plan.load_depth:
        return 0
    lap = sum(staging.depth * staging.chunk_bytes for staging in plan.stagings_of(plan.problem.tiles)) // (32 * 4)
    spare = _room(plan) - plan.sums - 16
    return max(min(spare // lap, (plan.chunks - 1) // plan.load_depth, MOST_HELD_LAPS), 0)


def most_sums(plan: Plan) -> int:
    # ptxas wants one MMA's operands to fit the registers that the block starts with.
    return min(max(_room(plan), FEW_SUMS), plan.strips * (_at_launch(plan) - 26))


def _at_launch(plan: Plan) -> int:
    warpgroups = -(-plan.threads // WARPGROUP)
    return min(REGISTER_FILE // (warpgroups * WARPGROUP) // 8 * 8, MOST_REGISTERS)


def _room(plan: Plan) -> int:
    """A consumer's registers, less what its epilogue and its loops need."""
    problem = plan.problem
    planes = {part: 2 if part.pairing else 1 for part in problem.outputs + problem.tiles}
    live_values = sum(planes.values()) + len(problem.vectors) + len(problem.scalars)
    reserve = (
        30
        + 4 * max(live_values - 3, 0)
        + 14 * sum(count for matrix, count in planes.items() if not plan.stages_through_tma(matrix))
        + 8 * problem.stochastic
        + 32 * (plan.split_k > 1)
    )
    return (plan.registers[1] if plan.registers else _at_launch(plan)) - reserve

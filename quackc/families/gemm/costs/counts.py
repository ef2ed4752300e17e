"""How much work a call is, whatever the GPU."""

from typing import NamedTuple

from quackc.families.gemm.expression import ACTIVATIONS, GATED
from quackc.families.gemm.plan import Plan


class Counts(NamedTuple):
    ctas: str  # tiles, or parts of tiles
    waves: str
    steps: str
    missing_rows: str
    kilobytes: str


def counts_of(plan: Plan) -> Counts:
    """The host cannot see the offsets, so groups count as equally long."""
    varlen = plan.problem.varlen
    k = "k // 2" if plan.problem.fp8 else "k"  # in elements of two bytes
    items, matrices = "likely_items", f"batches * (m * {k} + n * {k} + m * n)"
    if plan.problem.masked:
        matrices = f"batches * ((rows + n) * {k} + rows * n)"
    elif varlen in ("m", "n"):
        matrices = f"({varlen} + min(batches, {varlen}) * {'n' if varlen == 'm' else 'm'}) * {k} + m * n"
    elif varlen:
        matrices = "(m + n) * k + batches * m * n"
    # A cluster lies within one GPC, which leaves SMs over: an H100 holds 30 clusters of four, but not 40 of three.
    share = "* 10 // 11" if plan.cluster % 3 else "* 8 // 9"
    usable = "sm_count" if plan.cluster <= 2 else f"sm_count {share}"
    return Counts(
        ctas=f"{items} * {plan.cluster}",
        waves=f"ceil_div({items}, max({usable} // {plan.cluster}, 1))",
        steps=f"ceil_div(k, {plan.tile_k * plan.split_k}{' * batches' * (varlen == 'k')})",
        missing_rows=f"(max({plan.step('m')} - m, 0) + max({plan.step('n')} - columns, 0))",
        kilobytes=f"(({matrices}) // 512)",
    )


def epilogue_work(plan: Plan) -> float:
    """As a multiple of a plain store's."""
    problem = plan.problem
    steps = {node for output in problem.epilogue.outputs for node in output.value.steps() if node.arguments}
    functions = sum(node.op == "div" or node.op.removeprefix("d") in (*ACTIVATIONS, *GATED, "exp") for node in steps)
    moved = sum(
        matrix.element_bytes / 2 * (2 if matrix.pairing else 1) * (1 if plan.staging(matrix) else 8)
        for matrix in problem.outputs + problem.tiles
    )
    work = 0.5 + 0.5 * moved + 0.1 * len(steps) + 2 * (functions + problem.stochastic)
    return work / 2 if problem.epilogue.paired_acc else work


def ps(nanoseconds: float) -> int:
    """Formulas have only integers, so they work in picoseconds."""
    return round(nanoseconds * 1000)

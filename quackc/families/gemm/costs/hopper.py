"""The cost model of the WGMMA kernels and the general one, fitted to an H100.

A mainloop takes about as long as the slowest of four things: its busiest SM, the card's power budget, L2, and DRAM.
"""

from typing import Any, NamedTuple

from quackc.families.gemm.costs import symbolic
from quackc.families.gemm.costs.traits import Call, Kernel, call_of, kernel_of
from quackc.families.gemm.plan import Plan
from quackc.model.target import Target


class Fit(NamedTuple):
    """Nanoseconds, or factors; scripts/fit_cost_model.py prints them. A step is 128 bytes along K."""

    # One SM's step: the slowest of these.
    mma: float = 8.755  # for each 1024 elements of the tile
    shared_row: float = 0.2237  # for each row that an MMA reads from shared memory or a load writes there
    a_row: float = 0.4658
    b_row: float = 0.3574
    missing_row: float = 1.41  # for each row past the tensor's end, on top of the slowest
    own_b_row: float = 0.4461  # for each that this CTA fetches itself
    latency: float = 604.4  # of a load, over the stages in flight on the SM
    round_trip: float = 75.65  # the least that a CTA takes over a stage of any depth
    wait_share: float = 0.3189  # of the wait for a stage, which the others never hide
    split_step: float = 13.99  # CTAs that split K drift apart
    # Promoted FP8: one warpgroup's MMAs and additions follow each other.
    promoted: float = 1.315  # a factor on the MMAs
    promotion: float = 4.645  # for each 1024 accumulators of a warpgroup
    promotion_wait: float = 15.99  # for each wait for MMAs
    column_scale: float = 0.1379
    stage_scales: float = 39.83  # where each stage waits for its own
    # Every step of every CTA, shared among the SMs.
    power_mma: float = 8.985
    power_ring: float = 5.428  # the same, over the stages: a shallow ring leaves gaps
    power_a_row: float = 0.04487
    l2_a_row: float = 0.1354
    l2_b_row: float = 0.6211
    # For each 1024 bytes to or from DRAM.
    dram_weights: float = 0.1516
    dram_others: float = 0.1304  # L2 holds some of them
    crowding: float = 0.1842  # a share more, where a second CTA may join an SM while others are empty
    few_loads: float = 0.113  # a share more where no SM has a CTA, and in proportion less until each has two
    # CTAs drift out of step over a dozen waves, and then share fewer of their loads in L2.
    drift: float = 0.01154  # for each step, wave and row
    idle_tail: float = 0.3709  # for each row of B and each step that an SM stands idle in the last of several waves
    # None of the four hides the others wholly.
    sm_share: float = 0.2053
    power_share: float = 0.41
    l2_share: float = 0.6077
    dram_share: float = 0.8527
    # Once a call.
    launch: float = 952.2
    cluster: float = 311.1
    counter: float = 437.2
    last_store: float = 48.65  # for each 1024 elements
    # Once a tile.
    epilogue: float = 21.19  # for each 1024 elements
    store_wait: float = 56.4
    short_store: float = 5.066  # for each 1024 elements and each halving
    transposed: float = 10.36  # for each 1024 elements, with swapped operands
    sender: float = 10.32  # for each other CTA of a cluster that splits K
    reduction: float = 109.7  # for each 1024 accumulators that travel in a cluster
    handover: float = 229.6  # for each 1024 of stream-K's


FITTED = Fit()
# Beside another stream's kernel, several waves in a fixed order take twice as long. So a near tie goes to `balanced`.
STATIC_RISK, LARGE_TILE = 0.02, 128 * 128


def cost_formula(plan: Plan, target: Target, work: float) -> str:
    call = Call(*(0 if text == "0" else symbolic.Term(text) for text in call_of(plan)))
    nanoseconds = estimate(kernel_of(plan, work), call, FITTED, symbolic.maximum, symbolic.minimum)
    is_exposed = plan.persistence == "static" and plan.rows.extent * plan.columns.extent >= LARGE_TILE
    risk = symbolic.minimum(call.waves - 1, 1) * STATIC_RISK if is_exposed and not plan.problem.grouped else 0
    return symbolic.formula(nanoseconds * ((risk + 1) * penalty(plan)))


def estimate(kernel: Kernel, call: Call, fit: Fit, most: Any, least: Any) -> Any:
    """It has no branch, so it works on formulas and on arrays, given their `max` and `min`."""
    mma = _mma_step(kernel, fit, most, least)
    return _mainloops(kernel, call, fit, mma, most, least) + _overheads(kernel, call, fit, mma, most, least)


def _mma_step(kernel: Kernel, fit: Fit, most: Any, least: Any) -> Any:
    shared = (kernel.mma_rows + kernel.a_rows + kernel.b_rows) * fit.shared_row
    step = most(kernel.area * fit.mma, shared)
    promotion = kernel.area / kernel.warpgroups * fit.promotion + kernel.column_scales * fit.column_scale
    in_turn = step / kernel.warpgroups + promotion + kernel.promoted_mmas * fit.promotion_wait
    scales = kernel.block_scales * (1 - kernel.looks_ahead) * fit.stage_scales
    return most(step, least(kernel.promoted_mmas, 1) * (most(step * fit.promoted, in_turn) + scales))


def _mainloops(kernel: Kernel, call: Call, fit: Fit, mma: Any, most: Any, least: Any) -> Any:
    loads, depth = kernel.a_loads + kernel.b_loads, kernel.depth
    loading = kernel.a_rows * fit.a_row + kernel.b_rows * fit.b_row + kernel.b_loads * fit.own_b_row
    waiting = most(fit.latency / kernel.stages, fit.round_trip) / depth * (call.rounds / call.waves)
    exposed = (
        waiting * fit.wait_share + call.missing_rows * fit.missing_row + least(kernel.split - 1, 1) * fit.split_step
    )
    own_steps = (call.waves * call.stages - call.stages_saved) * depth
    mean_steps = call.ctas * call.stages * depth / call.sms
    dram = call.weight_kilobytes * (fit.dram_weights - fit.dram_others) + call.kilobytes * fit.dram_others
    crowding = most(2 - call.waves, 0) * ((kernel.resident - 1) * fit.crowding)
    dram *= 1 + crowding + most(2 - call.ctas / call.sms, 0) * (fit.few_loads / 2)

    sm = own_steps * (most(most(mma, loading), waiting) + exposed)
    energy = kernel.area * (fit.power_mma + fit.power_ring / kernel.stages) + kernel.a_rows * fit.power_a_row
    power = mean_steps * energy
    l2 = mean_steps * (kernel.a_loads * fit.l2_a_row + kernel.b_loads * fit.l2_b_row)
    unhidden = sm * fit.sm_share + power * fit.power_share + l2 * fit.l2_share + dram * fit.dram_share

    later_waves = call.waves - 1
    drift = own_steps * least(later_waves, 12) * least(call.tiles_m - 1, 1) * (loads * fit.drift)
    tail = (own_steps - mean_steps) * least(later_waves, 1) * (kernel.b_rows * fit.idle_tail)
    return most(sm, power, l2, dram) + unhidden + drift + tail


def _overheads(kernel: Kernel, call: Call, fit: Fit, mma: Any, most: Any, least: Any) -> Any:
    launch = fit.launch + least(kernel.cluster - 1, 1) * fit.cluster
    stores = kernel.waits * fit.store_wait + kernel.area * (
        kernel.halvings * fit.short_store + kernel.swapped * fit.transposed
    )
    finish = kernel.area * (fit.epilogue * kernel.work + fit.reduction * (1 - 1 / kernel.split))
    finish += (kernel.split - 1) * fit.sender
    # Ping-pong's epilogue shows only where it outlasts the other warpgroup's mainloop.
    hidden = call.stages * (kernel.pingpong * kernel.depth * mma)
    between = most(finish + stores * (1 - kernel.deferred) + kernel.relaunched * launch - hidden, 0)
    last = finish + stores + kernel.area * fit.last_store + call.tails * (kernel.area * fit.handover)
    once = launch + least(call.waves - 1, 1) * (kernel.counted * fit.counter)
    return once + (call.waves - 1) * between + last


def penalty(plan: Plan) -> float:
    """A factor for what the timings leave out."""
    if plan.any_alignment:
        return 2.5
    # TMA moves a box a row at a time, so short rows cost it more.
    operands = max({128: 0, 64: 15}.get(operand.box.pitch, 70) for operand in plan.operands)
    tiles = [{128: 2, 64: 3}.get(staging.box.pitch, 8) for staging in plan.stagings_of(plan.problem.tiles)]
    # Direct stores are for the calls that nothing else serves.
    return 1 + (operands + max(tiles, default=0) * plan.pingpong + 25 * (plan.store == "direct")) / 100

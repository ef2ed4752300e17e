"""Hopper's schedules, cooperative and pingpong: TMA, WGMMA, and split-K across a cluster."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from quackc.families.gemm import registers
from quackc.families.gemm.costs.hopper import cost_formula
from quackc.families.gemm.plan import LAPS, STORE_BUFFERS, Plan
from quackc.families.gemm.planners import common
from quackc.families.gemm.planners.planner import Defaults, Planner, Schedule, tiles
from quackc.families.gemm.problem import Problem
from quackc.model.errors import Illegal
from quackc.model.family import Options
from quackc.model.target import Target

MOST_HELD_PHASES = 3  # each costs a copy of the mainloop
MOST_EARLY_LOADS, MOST_COLUMN_SCALES = 6, 11  # beside which a mainloop can look ahead; found by compiling

# L2 limits a tile that is not multicast, and sharing the weights helps more than sharing the activations: hence 2x1.
# A balanced order keeps another stream's kernel from doubling a large GEMM's time.
_BALANCED: dict[str, Any] = {"cluster": (2, 1), "persistence": "balanced"}
DENSE = (
    tiles((128, 256), (128, 192), (128, 128), cluster=(2, 1)),
    tiles((128, 256), store="deferred", **_BALANCED) + tiles((128, 256), (128, 192), (128, 128), **_BALANCED),
    *(tiles((128, n), cluster=(2, 1), schedule="pingpong") for n in (208, 192, 160, 128)),
    tiles((128, 64)),
    tiles((64, 64)),
    tiles((64, 64), split_k=2),
    tiles((16, 64), tile_k=128, swap_ab=True, split_k=4) + tiles((16, 128), swap_ab=True, split_k=4),
)
PROMOTED = (
    *(tiles((128, n), cluster=(2, 1)) for n in (256, 192, 128)),
    tiles((128, 256), (128, 192), (128, 128), **_BALANCED),
    tiles((128, 64), (128, 128), (128, 256)),
    tiles((64, 64), (64, 128), (64, 256)),
    tiles((64, 64), (64, 128), (64, 256), split_k=2),
    tiles((16, 64), (16, 128), swap_ab=True, split_k=4),
)
# Groups are short and many, so they fill the card by themselves, and a cluster along them is often half empty.
GROUPED = (
    tiles((128, 256), (128, 192), (128, 128), cluster=(2, 1)),
    tiles((128, 256), (128, 192), (128, 128)),
    tiles((128, 128), schedule="pingpong"),
    tiles((64, 128), (64, 64), schedule="pingpong") + tiles((64, 128), (64, 256)),
    tiles((32, 128), swap_ab=True),
)


def defaults(problem: Problem, given: Options) -> Defaults:
    return Defaults(
        {"schedule": "cooperative"}, GROUPED if problem.grouped else PROMOTED if problem.promotes else DENSE
    )


def make_plan(problem: Problem, schedule: Schedule, target: Target) -> Plan:
    pingpong = schedule.schedule == "pingpong"
    _check(problem, schedule, target, pingpong)
    mma = "wgmma_promoted" if problem.promotes else "wgmma"
    parts = common.name_parts(schedule, "specialised", "tma", mma, "cluster")
    warpgroups = 2 if pingpong or schedule.tile[schedule.swap_ab] == 256 else common.row_extent(problem, schedule) // 64
    plan = common.unplaced_plan(problem, schedule, target, parts, warpgroups)
    plan = replace(plan, pingpong=pingpong, overlaps_chunks=not pingpong)
    plan = replace(plan, registers=registers.register_split(plan))
    if problem.promotes:
        plan = replace(plan, promoted_columns=_promoted_columns(plan))
    plan = replace(plan, pins_invariants=plan.stores_wide)
    if _takes_turns(plan) and _can_pin(plan):
        plan = replace(plan, pins_invariants=True, shuffles_invariants=True, relays_work=_can_relay(plan))
    if plan.accumulators > (most := registers.most_accumulators(plan)):
        raise common.too_many_accumulators(plan, schedule, most)
    plan = _staged(plan, schedule, target)
    if schedule.store == "deferred":
        plan = replace(plan, deferred_chunks=_deferred_chunks(plan))
    return replace(plan, held_phases=_held_phases(plan), ends_in_ring=_ends_in_ring(plan))


def _check(problem: Problem, schedule: Schedule, target: Target, pingpong: bool) -> None:
    if target.capability != (9, 0):
        reason = f"the {schedule.schedule} schedule needs sm_90a's WGMMA, which {target.name} lacks"
        raise Illegal(f"{reason}. Leave schedule out.", "schedule")
    common.check_fp8(problem, schedule, target)
    if problem.promotes and pingpong:
        reason = "accumulators are promoted while another warpgroup multiplies, so ping-pong needs fast_accum"
        raise Illegal(reason, "schedule", "fast_accum")
    common.check_tile(problem, schedule, 64, 8)
    if schedule.tile_k not in (32, 64, 128):
        raise Illegal("tile_k must be 32, 64 or 128", "tile_k")
    if schedule.cluster[0] * schedule.cluster[1] > 8:
        raise Illegal("a cluster has at most 8 CTAs. Try 2x1.", "cluster")
    if schedule.persistence == "clc":
        raise Illegal("Hopper has no cluster launch control. Try dynamic.", "persistence")
    if pingpong and schedule.persistence == "none":
        raise Illegal("ping-pong overlaps one tile with the next, so it must be persistent", "persistence", "schedule")
    if problem.gather and schedule.cluster[1] > 1:
        raise Illegal("a gathered A cannot be multicast, so the cluster's N must be 1", "cluster", "gather")
    if schedule.split_k > 1 and schedule.cluster != (1, 1):
        raise Illegal("split_k forms a cluster of its own, so cluster must be 1x1", "split_k", "cluster")
    if schedule.persistence in ("balanced", "stream_k") and problem.grouped:
        raise Illegal(f"{schedule.persistence} is for an op with no batches or groups. Try dynamic.", "persistence")
    if schedule.persistence == "stream_k" and (pingpong or schedule.split_k > 1):
        raise Illegal("stream_k needs the cooperative schedule, and no split_k", "persistence", "schedule", "split_k")
    if schedule.store in ("wide", "deferred"):
        _check_wide_stores(problem, schedule)
    if schedule.split_k > 1 and pingpong:
        raise Illegal("split_k needs the cooperative schedule", "split_k", "schedule")


def can_store_wide(problem: Problem) -> bool:
    """Chunks overlap, which is harmless only if storing one twice changes nothing."""
    out, *others = problem.outputs
    is_plain = out.element_bytes == 2 and out.inner == "n" and problem.varlen != "n" and not out.pairing
    return is_plain and not (others or problem.tiles or problem.add_to_output)


def _check_wide_stores(problem: Problem, schedule: Schedule) -> None:
    store = f"store {schedule.store}"
    if not can_store_wide(problem):
        reason = (
            f"{store} needs one 16-bit output, with N contiguous and uncut, no add_to_output and no [m, n] operands"
        )
        raise Illegal(reason, "store", "epilogue", "out_dtype", "d_major", "add_to_output")
    columns = schedule.tile[0] if schedule.swap_ab else schedule.tile[1] // (1 + problem.epilogue.paired_acc)
    if columns < 16:
        raise Illegal(f"{store} needs a tile of at least 16 columns", "store", "tile")
    most_parts = 2 if schedule.store == "wide" and not schedule.swap_ab else 1
    if schedule.split_k > most_parts or schedule.persistence == "stream_k":
        raise Illegal(f"{store} does not go with this split of K", "store", "split_k", "persistence")
    if schedule.store == "deferred" and schedule.schedule == "pingpong":
        raise Illegal("ping-pong already stores beside the other warpgroup's MMAs. Try wide.", "store", "schedule")


def _staged(plan: Plan, schedule: Schedule, target: Target) -> Plan:
    """The plan with its stages. It looks ahead only if they leave room for the scales' further slots."""
    usual = common.fit_stages(plan, schedule, target)
    if _can_look_ahead(plan):
        parts = plan.parts._replace(mma="wgmma_lookahead", loader="tma_scale_batches" if plan.scales else "tma")
        scales = tuple(replace(side, slots=LAPS) for side in plan.scales)
        with suppress(Illegal):
            ahead = common.fit_stages(replace(plan, parts=parts, scales=scales), schedule, target)
            return ahead if ahead.stages == usual.stages else usual
    return usual


def _takes_turns(plan: Plan) -> bool:
    """Whether warpgroups promote in turn. Each instruction between one's groups of MMAs is then lost time."""
    return plan.problem.promotes and plan.warpgroups > 1 and not (plan.swapped or plan.problem.gather)


def _can_look_ahead(plan: Plan) -> bool:
    """It needs registers for the next stage's scales."""
    problem = plan.problem
    if not _takes_turns(plan):
        return False
    is_light = not problem.tiles and len(problem.outputs) == 1 and registers.early_loads(plan) <= MOST_EARLY_LOADS
    return is_light and not _has_many_scales(plan) and plan.row_tiles * plan.columns.extent <= 256


def _can_pin(plan: Plan) -> bool:
    """Found by compiling: beside a large tile's [m, n] operands, these leave no register for it."""
    is_crowded = bool(plan.problem.tiles) and plan.accumulators > 96
    return not (is_crowded and (_has_many_scales(plan) or plan.problem.stochastic))


def _has_many_scales(plan: Plan) -> bool:
    return bool(plan.scales) and plan.scales[1].count > MOST_COLUMN_SCALES


def _can_relay(plan: Plan) -> bool:
    """A producer that gives registers away is a whole warpgroup, and so has a warp to spare."""
    return bool(plan.registers) and plan.parts.reducer == "none" and plan.persistence != "none"


def _ends_in_ring(plan: Plan) -> bool:
    """A tile that has more chunks than buffers would wait for TMA, and after the last one nothing hides that."""
    if not plan.pins_invariants or plan.pingpong or plan.parts.reducer != "none" or len(plan.stagings) != 1:
        return False
    (staging,), ring_bytes = plan.stagings, plan.stages * (plan.rows.stage_bytes + plan.columns.stage_bytes)
    tile_bytes = plan.tile_warps // plan.buffer_warps * plan.chunks * staging.chunk_bytes
    return plan.chunks > staging.depth == STORE_BUFFERS and tile_bytes <= ring_bytes


def _deferred_chunks(plan: Plan) -> int:
    spare = registers.room(plan) - plan.accumulators - registers.beside_accumulators(plan, plan.promoted_columns)
    count = min((spare - 3 * registers.early_loads(plan) - 12 * plan.problem.grouped) // (plan.chunk // 4), plan.chunks)
    if count < 1:
        raise Illegal("this tile leaves no registers for deferred results. Try wide.", "store", "tile")
    return count


def _promoted_columns(plan: Plan) -> int:
    """A promoted MMA's products need registers beside the accumulators, and a narrow one reads the rows again."""
    extent, spare = plan.columns.extent, registers.per_consumer(plan) - plan.accumulators
    widths = [extent // parts for parts in (1, 2, 4) if extent % (8 * parts) == 0]
    return next((width for width in widths if registers.beside_accumulators(plan, width) <= spare), widths[-1])


def _held_phases(plan: Plan) -> int:
    """Waiting for a residual chunk by chunk costs 4% at K = 4096. Ping-pong hides that behind the other warpgroup."""
    if plan.pingpong or plan.parts.reducer != "none" or not plan.load_depth:
        return 0
    each = sum(staging.depth * staging.chunk_bytes for staging in plan.stagings_of(plan.problem.tiles)) // (32 * 4)
    spare = registers.room(plan) - plan.accumulators - 16 - registers.beside_accumulators(plan, plan.promoted_columns)
    return max(min(spare // each, (plan.chunks - 1) // plan.load_depth, MOST_HELD_PHASES), 0)


PLANNER = Planner(defaults, make_plan, cost_formula)

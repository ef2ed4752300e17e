"""The ring of stages between the producer and the consumers, and its full and empty mbarriers."""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, cute

from quackc.families.gemm.plan import LAPS
from quackc.kernels.common import barriers
from quackc.kernels.common.integers import divide, select
from quackc.kernels.gemm.cta import Cta


class State(NamedTuple):
    """Immutable, since the DSL loses what a helper changes inside a dynamic loop: return it, and rebind it."""

    stage: Int32
    phase: Int32  # where scales run ahead of the ring, it counts `LAPS` passes over it, and otherwise two


def initialise(cta: Cta) -> None:
    plan = cta.plan
    for stage in range(plan.stages):
        barriers.initialise(full_barrier(cta, stage), 1 + plan.copy_threads)
        barriers.initialise(cta.barrier(plan.barriers.empty, stage), plan.stage_releases + plan.stage_readers)


def first_state() -> State:
    return State(Int32(0), Int32(0))


def advance(cta: Cta, state: State) -> State:
    wraps = state.stage == cta.plan.stages - 1
    stage = select(wraps, Int32(0), state.stage + 1)
    return State(
        stage,
        select(wraps, (state.phase + 1) & (LAPS - 1) if cta.plan.batches_scales else state.phase ^ 1, state.phase),
    )


def skip(cta: Cta, state: State, count: Int32) -> State:
    wraps, stage = divide(state.stage + count, cta.plan.stages)
    return State(stage, (state.phase + wraps) & (LAPS - 1) if cta.plan.batches_scales else state.phase ^ (wraps & 1))


def parity(cta: Cta, state: State) -> Int32:
    return state.phase & 1 if cta.plan.batches_scales else state.phase


def slot(cta: Cta, state: State) -> Int32:
    """Of the stage's block scales, where they run ahead of the ring."""
    return state.stage + state.phase * cta.plan.stages


def full_barrier(cta: Cta, stage: Int32 | int) -> Int32:
    return cta.barrier(cta.plan.barriers.full, stage)


def wait_until_full(cta: Cta, state: State) -> None:
    barriers.wait(full_barrier(cta, state.stage), parity(cta, state))
    if cta.plan.problem.gather and not cta.plan.uses_mma_sync:
        barriers.acquire_for_async_proxy()  # cp.async wrote A through the generic proxy


def wait_until_empty(cta: Cta, state: State) -> None:
    barriers.wait(cta.barrier(cta.plan.barriers.empty, state.stage), parity(cta, state) ^ 1)


@cute.jit
def drain(cta: Cta, state: State) -> None:
    for _ in cutlass.range(cta.plan.stages, unroll=1):
        wait_until_empty(cta, state)
        state = advance(cta, state)


@cute.jit
def pass_over(cta: Cta, state: State, count: Int32) -> State:
    """Release stages unread."""
    for _ in cutlass.range(count, unroll=1):
        wait_until_full(cta, state)
        release(cta, state.stage, Boolean(True))
        state = advance(cta, state)
    return state


def release_previous(cta: Cta, state: State, when: Boolean) -> None:
    release(cta, select(state.stage == 0, Int32(cta.plan.stages), state.stage) - 1, when)


def release(cta: Cta, stage: Int32, when: Boolean) -> None:
    release_for_thread(cta, stage, when)
    release_for_warp(cta, stage, when)


def release_for_thread(cta: Cta, stage: Int32, when: Boolean) -> None:
    """After its own last load from the stage, which may be well before the MMAs end."""
    if cta.plan.stage_readers:
        barriers.arrive(cta.barrier(cta.plan.barriers.empty, stage), when)


def release_for_warp(cta: Cta, stage: Int32, when: Boolean) -> None:
    plan = cta.plan
    empty = cta.barrier(plan.barriers.empty, stage)
    if plan.multicasts:
        barriers.arrive_remote(empty, cta.peer, when & (cta.lane < plan.cluster))
    else:
        barriers.arrive(empty, when & (cta.lane == 0))

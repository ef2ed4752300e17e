"""The warp-specialised, persistent GEMM: a producer, and up to three consumer warpgroups that hold the accumulators.

With WGMMA it is SM90's cooperative or ping-pong kernel, and with mma.sync the specialised kernel of SM100 and SM120.

An arrival at a CTA that has exited is a fault, so each CTA waits for the last that its peers will send it.
A relaxed cluster barrier at the end would not do: it can overtake an arrival that is on its way.
"""

from functools import partial
from typing import Any

from cutlass import Int32, const_expr, cute
from cutlass.cute import arch

from quackc.families.gemm.plan import ROW_TILE, Plan
from quackc.kernels.common import barriers, tma
from quackc.kernels.common.integers import select
from quackc.kernels.gemm import pipeline
from quackc.kernels.gemm.cta import Cta
from quackc.kernels.gemm.entry import pingpong, producer
from quackc.kernels.gemm.epilogue import deferred, tma_transfers, vectors
from quackc.kernels.gemm.epilogue.finish import finish
from quackc.kernels.gemm.scheduler import relay
from quackc.kernels.gemm.work import Work, begin, end, first_work, k_steps, next_work


@cute.jit
def gemm(plan: Plan, parameters: dict[str, Any]) -> None:
    cta = Cta.here(plan, parameters)
    if cta.warp == 0:
        with arch.elect_one():
            _initialise(cta)
    arch.mbarrier_init_fence()
    arch.barrier()
    if const_expr(plan.cluster > 1):
        barriers.sync_cluster()

    if cta.warpgroup == plan.warpgroups:
        _rebalance(plan, producing=True)
        if (cta.warp & 3) < plan.producer_warps:
            _produce(cta)
        if const_expr(plan.relays_work):  # noqa: SIM102
            if (cta.warp & 3) == 3:
                relay.run(cta)
    else:
        _rebalance(plan, producing=False)
        _consume(cta)


def _initialise(cta: Cta) -> None:
    producer.initialise(cta)
    tma_transfers.initialise(cta)
    if cta.plan.pingpong:
        pingpong.initialise(cta)
    cta.reducer.initialise(cta)
    cta.scheduler.initialise(cta, cta.plan.producer_warps + (1 if cta.plan.relays_work else 4 * cta.plan.warpgroups))
    if cta.plan.relays_work:
        relay.initialise(cta)


def _rebalance(plan: Plan, producing: bool) -> None:
    if plan.registers and producing:
        arch.setmaxregister_decrease(plan.registers[0])
    elif plan.registers:
        arch.setmaxregister_increase(plan.registers[1])


def _produce(cta: Cta) -> None:
    state = producer.run(cta, requests_first=False)
    if cta.plan.multicasts:
        pipeline.drain(cta, state)
    if cta.plan.copy_threads:
        arch.cp_async_commit_group()
        arch.cp_async_wait_group(0)  # a thread must not exit before its copies have arrived at their barriers


@cute.jit
def _consume(cta: Cta) -> None:
    arch.griddepcontrol_wait()
    # PDL's trigger comes only now, so that the next kernel's early loads can overlap this kernel and none before it.
    if const_expr(not cta.plan.problem.packing):  # whose loader chooses its own moment
        arch.griddepcontrol_launch_dependents()
    work, state, tiles_done = first_work(cta), pipeline.first_state(), Int32(0)
    if const_expr(cta.plan.pingpong):  # noqa: SIM102
        if cta.warpgroup == 1:
            work, state = pingpong.skip(cta, work, state)
    waiting = deferred.before_first(cta, work)

    while work.valid:
        transfers = deferred.Transfers(cta, work, tiles_done, cta.reducer.owns(cta, work))
        prefetched = vectors.prefetch(cta, work)
        if const_expr(cta.plan.pingpong):
            pingpong.wait_for_turn(cta, tiles_done)
        needed, state = _spare_idle_rows(cta, work, state)
        acc, state = cta.mma.multiply(cta, needed, state, transfers.prefetches() + deferred.stores(cta, waiting))
        if const_expr(cta.plan.pingpong):
            pingpong.pass_turn(cta)
        elif const_expr(cta.plan.relays_work):
            following = relay.receive(cta, work, tiles_done)
        else:
            following = next_work(cta, work)  # while the last MMAs run
        acc = cta.mma.collect(cta, needed, acc, state)
        if const_expr(cta.plan.ends_in_ring and cta.plan.deferred_chunks < cta.plan.chunks):
            transfers.use_ring_if(~following.valid)
        vectors.share(cta, prefetched)
        cta.reducer.reduce(cta, work, acc, tiles_done, partial(finish, cta, work, prefetched, transfers))
        if const_expr(cta.plan.pingpong):
            following, state = pingpong.skip(cta, next_work(cta, work), state)
        work, tiles_done, waiting = following, tiles_done + 1, transfers.results
    deferred.store_last(cta, waiting)
    cta.reducer.drain(cta, tiles_done)
    tma.wait_until_read(0)


def _spare_idle_rows(cta: Cta, work: Work, state: pipeline.State) -> tuple[Work, pipeline.State]:
    """A warpgroup whose rows all lie past the group's end leaves the tensor cores to the others."""
    plan = cta.plan
    if plan.problem.varlen != plan.rows.axis or (plan.tile_warps <= 4 and not plan.multicasts):
        return work, state
    first = begin(work, plan.rows.axis) + (cta.warpgroup * 4 * ROW_TILE if plan.tile_warps > 4 else 0)
    idle = first >= end(work, plan.rows.axis)
    state = pipeline.pass_over(cta, state, select(idle, k_steps(work, plan.tile_k), Int32(0)))
    return work._replace(k_end=select(idle, work.k_begin, work.k_end)), state

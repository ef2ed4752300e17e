"""A spare producer warp follows the schedule, and hands each tile to the consumers ready located.

Where accumulators are promoted, no MMA is in flight between two tiles, so the divisions would idle the tensor cores.
"""

from cutlass import Boolean, Int32, cute
from cutlass.cute import arch

from quackc.families.gemm.plan import WARPGROUP, Plan
from quackc.kernels.common import barriers, memory
from quackc.kernels.common.integers import select
from quackc.kernels.gemm.cta import Cta
from quackc.kernels.gemm.work import Work, first_work, next_work


def initialise(cta: Cta) -> None:
    full, empty, _ = _places(cta)
    barriers.initialise(full, 1)
    barriers.initialise(empty, WARPGROUP * cta.plan.warpgroups)


@cute.jit
def run(cta: Cta) -> None:
    arch.griddepcontrol_wait()
    work, sent = first_work(cta), Int32(0)
    while work.valid:
        work = next_work(cta, work)
        _send(cta, work, sent)
        sent += 1


def receive(cta: Cta, work: Work, tiles_done: Int32) -> Work:
    """The item after `work`, whose cursor it keeps."""
    (full, empty, start), names = _places(cta), _changing(cta.plan)
    barriers.wait(full, tiles_done & 1)
    valid, *words = (memory.load_shared(start + 4 * index, 1)[0] for index in range(1 + len(names)))
    barriers.arrive(empty, Boolean(True))
    return work._replace(valid=valid != 0, **dict(zip(names, words, strict=True)))


def _send(cta: Cta, work: Work, sent: Int32) -> None:
    full, empty, start = _places(cta)
    barriers.wait(empty, sent & 1 ^ 1)
    words = [select(work.valid, Int32(1), Int32(0)), *(getattr(work, name) for name in _changing(cta.plan))]
    for index, word in enumerate(words):
        memory.store_shared(start + 4 * index, [word], cta.lane == 0)
    barriers.arrive(full, cta.lane == 0)


def _changing(plan: Plan) -> list[str]:
    """The fields in which a CTA's items differ."""
    problem = plan.problem
    cut = [f"{problem.varlen}_begin", f"{problem.varlen}_end"] if problem.varlen else []
    return list(dict.fromkeys(["m_begin", "n_begin", *cut, *["batch"] * problem.grouped]))


def _places(cta: Cta) -> list[Int32]:
    """The full and empty barriers, and the item."""
    return [cta.barrier(cta.plan.barriers.relay, index) for index in range(3)]

"""The slots through which a dynamic scheduler tells all of a cluster's warps their next work item."""

from cutlass import Boolean, Int32

from quackc.families.gemm.plan import WORK_SLOTS
from quackc.kernels.common import barriers
from quackc.kernels.common.integers import divide
from quackc.kernels.gemm.cta import Cta
from quackc.kernels.gemm.work import Cursor


def initialise(cta: Cta, warps: int) -> None:
    arrivals = cta.plan.cluster if cta.plan.cluster > 1 else 32
    for slot in range(WORK_SLOTS):
        barriers.initialise(cta.barrier(cta.plan.barriers.work_full, slot), 1)
        barriers.initialise(cta.barrier(cta.plan.barriers.work_empty, slot), warps * arrivals)


def slot_of(cta: Cta, number: Int32) -> tuple[Int32, Int32, Int32, Int32]:
    """Where the index of a cluster's so-manyth item goes, its full and empty barriers, and their phase."""
    wraps, slot = divide(number, WORK_SLOTS)
    places = cta.plan.barriers
    address, full, empty = (cta.barrier(at, slot) for at in (places.work_index, places.work_full, places.work_empty))
    return address, full, empty, wraps & 1


def release(cta: Cta, empty: Int32, index: Int32) -> None:
    if cta.plan.cluster > 1:
        # A remote arrival can overtake the load of the index, and ptxas drops a shuffle of a uniform value.
        # So the arrival hangs on a test that every index passes.
        barriers.arrive_remote(empty, 0, (cta.lane == 0) & (index >= 0))
    else:
        barriers.arrive(empty, Boolean(True))  # every lane, since racecheck follows no warp sync


def drain(cta: Cta, cursor: Cursor) -> None:
    for ahead in range(WORK_SLOTS):
        _, _, empty, phase = slot_of(cta, cursor.received + ahead)
        barriers.wait(empty, phase ^ 1)

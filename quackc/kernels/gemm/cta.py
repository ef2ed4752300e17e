"""What every part of a kernel knows: the plan, the parameters, and where its thread stands in its CTA."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

from cutlass import Boolean, Int32, Int64, Uint8, Uint32
from cutlass.cute import arch

from quackc.families.gemm.plan import BARRIER_BYTES, Plan
from quackc.families.gemm.problem import Matrix, Vector
from quackc.kernels.common import memory, tma
from quackc.kernels.common.integers import divide
from quackc.kernels.common.internals import ptx


def _part(kind: str) -> Any:
    """Imported by name, so that a variant's cache key covers its own parts and no others."""
    return property(lambda cta: import_module(cta.plan.parts.module(kind)))


def _opaque_zero(parameters: dict[str, Any]) -> Int32:
    """A band is never negative, but ptxas cannot know that."""
    return parameters["band"] >> 31


@dataclass(frozen=True)  # or the DSL would take each call of a part for a change, and carry all this through loops
class Cta:
    plan: Plan
    parameters: dict[str, Any]
    shared: Int32  # the address of dynamic shared memory
    warp: Int32  # the warps that multiply come first
    lane: Int32
    rank: Int32  # in the cluster

    scheduler, loader, mma, reducer = map(_part, ("scheduler", "loader", "mma", "reducer"))

    @classmethod
    def here(cls, plan: Plan, parameters: dict[str, Any]) -> "Cta":
        shared = Int32(arch.get_dyn_smem(Uint8, alignment=1024).toint())
        if plan.pins_invariants:
            zero = _opaque_zero(parameters)  # with it, ptxas stops computing these again at every stage
            shared += zero
            parameters = parameters | {"b.policy": tma.evict_first_if(parameters["b.streamed"] != 0) ^ Int64(zero)}
        thread = arch.thread_idx()[0]
        rank = divide(arch.block_idx()[0], plan.cluster)[1]
        if plan.shuffles_invariants:
            shared, rank = (arch.make_warp_uniform(value + (thread & zero)) for value in (shared, rank))
        return cls(plan, parameters, shared, arch.make_warp_uniform(thread >> 5), thread & 31, rank)

    @property
    def opaque_zero(self) -> Int32:
        return _opaque_zero(self.parameters)

    @property
    def warpgroup(self) -> Int32:
        return self.warp >> 2

    @property
    def warpgroup_thread(self) -> Int32:
        return (self.warp & 3) * 32 + self.lane

    @property
    def issues_tma(self) -> Boolean:
        """Whether this producer warp is the one that does."""
        return (self.warp & 3) == 0 if self.plan.producer_warps > 1 else Boolean(True)

    @property
    def cluster_count(self) -> Int32:
        return divide(arch.grid_dim()[0], self.plan.cluster)[0]

    @property
    def peer(self) -> Int32:
        """The CTA that this lane signals, when a warp signals the whole cluster."""
        return divide(self.lane, self.plan.cluster)[1]

    @property
    def weights_policy(self) -> Int64:
        """L2's, for TMA's loads of B."""
        if self.plan.pins_invariants:
            return self.parameters["b.policy"]
        return tma.evict_first_if(self.parameters["b.streamed"] != 0)

    def place(self, axis: str) -> Int32:
        """This CTA's position in its cluster, along m or n."""
        return divide(self.rank, self.plan.cluster_m)[axis == "m"] if self.plan.multicasts else Int32(0)

    def barrier(self, array: int, index: Int32 | int) -> Int32:
        return self.shared + array + index * BARRIER_BYTES

    def end_basic_block(self, number: int) -> None:
        """A branch that is never taken, since a band is never negative, though ptxas cannot know that.

        Without it ptxas may start all of an unrolled loop's iterations at once, and run out of registers.
        """
        text = "{ .reg .pred never; AGAIN: setp.eq.s32 never, $0, $1; @never nanosleep.u32 0; @never bra AGAIN; }"
        ptx(text, self.parameters["band"], -number)

    def element_offset(self, part: Matrix | Vector, batch: Int32, half: int, index: Int32) -> Int64:
        """Elements from a tensor's start to a row of a matrix, or to an entry of a vector."""
        offset = Int64(index) * self.parameters[f"{part.name}.stride"]
        if part.stacked:
            offset += Int64(batch) * self.parameters[f"{part.name}.batch_stride"]
        if half:
            offset += self.parameters[f"{part.name}.half_stride"]
        return offset

    def row_address(self, matrix: Matrix, batch: Int32, half: int, row: Int32) -> Int64:
        offset = self.element_offset(matrix, batch, half, row)
        return self.parameters[f"{matrix.name}.address"] + offset * matrix.element_bytes

    def gathered_row(self, position: Int32, live: Boolean) -> tuple[Int32, Boolean]:
        """The row of A that a_idx has at a position, and whether it exists. One that does not is read as zeros."""
        row = memory.load_global(self.parameters["a_idx"] + Int64(position) * 4, 4, live, -1)
        return row, Uint32(row) < Uint32(self.parameters["source"])

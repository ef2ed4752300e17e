"""Everything a gemm kernel is specialised on. The recipe and the kernel both read it, so they agree.

This file is in every gemm variant's cache key. What only one target needs belongs in its planner, which is in none:
a planner's decisions reach the key as the plan's fields.
"""

from dataclasses import dataclass
from typing import NamedTuple

from quackc.families.gemm.problem import SCALE_BLOCK, Matrix, Problem, Vector

ROW_TILE = 16  # a warp holds its accumulators in tiles of this many rows, each as wide as the CTA's tile
WARPGROUP = 128
MMA_K_BYTES = 32
BARRIER_BYTES = 8
STORE_BUFFERS = 2  # a warp fills one while TMA drains the other
# A load's tensor map must start inside mapped memory. So a clipped one starts at its tensor, and has one more axis,
# whose stride is chosen so that this many steps along it and along the rows come to 2^64 bytes, which is nothing.
WRAP_STEPS = 2**30
LAPS = 4  # scales that are copied ahead of the ring have slots for so many passes over it
COUNTER_BITS = 16  # of the balanced scheduler's tile counter
WORK_SLOTS = 2  # of the queue through which a dynamic scheduler hands out work


class Parts(NamedTuple):
    """The modules that a kernel is composed of. Each field is a folder of quackc/kernels/gemm."""

    entry: str
    scheduler: str
    loader: str
    mma: str
    reducer: str

    def module(self, kind: str) -> str:
        return f"quackc.kernels.gemm.{kind}.{getattr(self, kind)}"


@dataclass(frozen=True)
class Box:
    """The piece of a matrix that one copy moves to or from shared memory."""

    matrix: Matrix
    inner: int
    outer: int
    clipped: bool = False  # the outer axis ends at the group's end, not the tensor's; `recipe` says how

    @property
    def wraps(self) -> bool:
        """Whether it is a clipped load. Only A and B have a K."""
        return self.clipped and self.matrix.outer == "k"

    @property
    def pitch(self) -> int:
        return self.inner * self.matrix.element_bytes

    @property
    def bytes(self) -> int:
        return self.outer * self.pitch


@dataclass(frozen=True)
class SmemOperand:
    """A's or B's stages in shared memory. A stage is a row of panels, each as wide as one swizzle span."""

    box: Box
    axis: str  # m or n
    extent: int  # of the tile along that axis, gate and up together
    tile_k: int
    multicast: int  # CTAs that each load one part and multicast it
    cut: bool  # groups cut its axis, so a tile may start anywhere along it
    offset: int = 0

    @property
    def matrix(self) -> Matrix:
        return self.box.matrix

    @property
    def k_major(self) -> bool:
        return self.matrix.inner == "k"

    @property
    def stage_bytes(self) -> int:
        return self.extent * self.tile_k * self.matrix.element_bytes

    @property
    def panel_bytes(self) -> int:
        return (self.extent if self.k_major else self.tile_k) * self.box.pitch

    def panels(self) -> list[tuple[int, int, int]]:
        """For each panel of each half: the half, its first element, and its offset in a stage."""
        halves, width = self.matrix.halves, self.box.inner
        span = self.tile_k if self.k_major else self.extent // halves
        half_bytes = (self.panel_bytes if self.k_major else self.stage_bytes) // halves
        return [
            (half, first, half * half_bytes + first // width * self.panel_bytes)
            for half in range(halves)
            for first in range(0, span, width)
        ]


@dataclass(frozen=True)
class Scales:
    """The block scales of one stage of A or B, as f32 values in the order of the tile's rows or columns."""

    axis: str  # m or n
    granule: int  # neighbours that share a scale wherever the tile lies, and so share an entry
    count: int
    offset: int = 0
    slots: int = 1  # for each stage

    @property
    def name(self) -> str:
        return "a_scale" if self.axis == "m" else "b_scale"

    @property
    def stage_bytes(self) -> int:
        return self.slot_bytes * self.slots

    @property
    def slot_bytes(self) -> int:
        """Slots that are filled at once start in different banks, and those of rows have room for one more vector."""
        return -(-self.count // 4) * 16 + 32 * (self.slots > 1 and self.count % 16 == 0)


@dataclass(frozen=True)
class Staging:
    """The buffers through which each warp moves chunks of one output or tile operand."""

    box: Box
    depth: int
    offset: int

    @property
    def chunk_bytes(self) -> int:
        return self.box.bytes * self.box.matrix.halves


class Barriers(NamedTuple):
    """Where each array of mbarriers starts."""

    full: int = 0
    empty: int = 0
    order: int = 0  # ping-pong's
    tile_loaded: int = 0
    work_full: int = 0
    work_empty: int = 0
    work_index: int = 0
    partial_full: int = 0
    partial_empty: int = 0
    relay: int = 0


@dataclass(frozen=True)
class Plan:
    problem: Problem
    parts: Parts
    persistence: str
    pdl: bool  # the GPU has programmatic dependent launch, so the kernel may start before the last one ends
    rows: SmemOperand  # the operand on the MMA's 64-row side: A, unless they are swapped
    columns: SmemOperand
    cluster_m: int
    cluster_n: int
    split_k: int  # CTAs of a cluster that each take a part of K
    k_slices: int  # sets of a CTA's warps that each take a part of every stage
    warpgroups: int  # those that multiply
    scales: tuple[Scales, ...] = ()  # with block scaling, the rows' and the columns'

    # A planner sets those that its parts use.
    store: str = "plain"  # the schedule's
    deferred_chunks: int = 0  # of a tile, which wait in registers and are stored during the next one's mainloop
    pingpong: bool = False  # two warpgroups take whole tiles in turn
    registers: tuple[int, int] | None = None  # of a producer and a consumer thread, after setmaxnreg
    promoted_columns: int = 0  # of one MMA, where each stage is accumulated apart and then added in f32
    ends_in_ring: bool = False  # a CTA's last tile is stored through the ring, which is free by then
    pins_invariants: bool = False  # the ring's address and the cache policy stay in registers
    shuffles_invariants: bool = False  # the same by a shuffle, and the rank too, which ptxas cannot compute again
    relays_work: bool = False  # a spare producer warp locates the tiles for the consumers
    column_groups: int = 1  # warpgroups that each take all of the rows, and a part of the columns
    steps_ahead: int = 0  # how many steps of sixteen columns ldmatrix runs ahead of mma.sync
    held_phases: int = 0  # passes over the epilogue's operand buffers that move into registers during the mainloop
    overlaps_chunks: bool = False  # there are registers for ptxas to compute several of the epilogue's chunks at once
    resident_ctas: int = 1  # ptxas leaves registers for so many on an SM

    # `layout.fit` sets these.
    stages: int = 0
    chunk: int = 0  # columns of a row tile that the epilogue finishes at a time: its subtile
    stagings: tuple[Staging, ...] = ()  # a matrix that has none goes straight to or from registers
    vectors_offset: int = 0
    partials_offset: int = 0
    barriers: Barriers = Barriers()  # noqa: RUF009 (it is immutable)
    shared_bytes: int = 0

    @property
    def uses_mma_sync(self) -> bool:
        return self.parts.mma.startswith("mma_sync")

    @property
    def uses_tmem(self) -> bool:
        return self.parts.mma.startswith("tcgen05")

    @property
    def has_producer(self) -> bool:
        """Whether TMA moves the data. Otherwise the warps that multiply do."""
        return self.parts.loader.startswith("tma")

    @property
    def any_alignment(self) -> bool:
        """Whether this is the general kernel."""
        return self.parts.loader.startswith("any_alignment")

    @property
    def operands(self) -> tuple[SmemOperand, SmemOperand]:
        """A's and B's."""
        return (self.rows, self.columns) if self.rows.axis == "m" else (self.columns, self.rows)

    @property
    def plain_operands(self) -> tuple[SmemOperand, ...]:
        """Those that are matrices in memory, which 4-bit weights are not."""
        return self.operands[:1] if self.problem.packing else self.operands

    @property
    def tile_k(self) -> int:
        return self.rows.tile_k

    @property
    def cluster(self) -> int:
        """Its CTAs either share their loads or split K, never both."""
        return self.cluster_m * self.cluster_n * self.split_k

    @property
    def multicasts(self) -> bool:
        return self.cluster_m * self.cluster_n > 1

    @property
    def threads(self) -> int:
        """The producer is one warp, unless it gathers or has registers to give away: that takes a warpgroup."""
        producer = WARPGROUP if self.registers or self.problem.gather else 32 * (1 + self.batches_scales)
        return WARPGROUP * self.warpgroups + producer * self.has_producer

    @property
    def copy_threads(self) -> int:
        """Threads that help to fill each stage with cp.async."""
        return WARPGROUP if self.problem.gather or not self.has_producer else 32 * bool(self.scales)

    @property
    def producer_warps(self) -> int:
        """Block scales get a warp of their own where the CTA has one: their copies hold up TMA's by 2 to 6%."""
        spare = self.threads - WARPGROUP * self.warpgroups > 32
        return 4 if self.problem.gather else 2 if self.scales and spare else 1

    @property
    def stage_releases(self) -> int:
        """Arrivals that free a stage. It is multicast into, so every CTA of the cluster must have read its own."""
        return self.tile_warps * self.k_slices * self.cluster_m * self.cluster_n

    @property
    def stage_readers(self) -> int:
        """Threads that also arrive, each for its own loads of what cp.async wrote: racecheck follows no warp sync."""
        reads_copies = bool(self.scales) or (self.problem.gather and self.uses_mma_sync)
        return 32 * self.tile_warps * self.k_slices if reads_copies and not self.uses_tmem else 0

    @property
    def tile_warps(self) -> int:
        """Warps among which one tile's row tiles are shared out."""
        return 4 * (1 if self.pingpong else self.warpgroups) // (self.k_slices * self.column_groups)

    @property
    def row_tiles(self) -> int:
        return self.rows.extent // (ROW_TILE * self.tile_warps)

    @property
    def output_row_tiles(self) -> int:
        """Where the rows are paired, the first half of a warp's row tiles is gate and the second is up."""
        return self.row_tiles // self.rows.matrix.halves

    @property
    def accumulators(self) -> int:
        """In each thread."""
        return self.row_tiles * self.warp_columns // 2

    @property
    def warp_columns(self) -> int:
        return self.columns.extent // self.column_groups

    @property
    def partial_bytes(self) -> int:
        """Of one warp's accumulators."""
        return self.accumulators * 32 * 4

    @property
    def chunks(self) -> int:
        """Chunks of one tile that fall to each warp."""
        return self.output_row_tiles * -(-self.step(self.columns.axis) // self.chunk)

    @property
    def batches_scales(self) -> bool:
        return self.parts.loader == "tma_scale_batches"

    @property
    def swapped(self) -> bool:
        return self.rows.axis == "n"

    @property
    def stores_wide(self) -> bool:
        """TMA takes as long over a short row as over one of 128 bytes, so the last chunk overlaps its neighbour."""
        return self.store in ("wide", "deferred")

    @property
    def buffer_warps(self) -> int:
        """Warps that fill a store buffer together. With swapped operands, it takes four to make a row wide."""
        return 4 if self.stores_wide and self.swapped else 1

    @property
    def loads_weights_early(self) -> bool:
        """Whether `constant_weights` helps: with groups, even the first tile depends on device data."""
        return self.has_producer and not self.problem.grouped

    def step(self, axis: str) -> int:
        """How far one tile reaches along m or n."""
        operand = self.operands[axis == "n"]
        return operand.extent // 2 if operand.matrix.pairing else operand.extent

    def width(self, matrix: Matrix) -> int:
        """Columns of a row tile that the epilogue moves at a time."""
        return SCALE_BLOCK if matrix.quantised and not self.swapped else self.chunk

    def stages_through_tma(self, matrix: Matrix) -> bool:
        """Or through its stand-in, vectors. Neither can start along the contiguous axis wherever a group does."""
        return not (self.any_alignment or self.store == "direct") and matrix.inner != self.problem.varlen

    @property
    def load_depth(self) -> int:
        """Chunks of the [m, n] operands that a warp has buffers for."""
        return next((staging.depth for staging in self.stagings_of(self.problem.tiles)), 0)

    def stagings_of(self, matrices: tuple[Matrix, ...]) -> list[Staging]:
        return [staging for staging in self.stagings if staging.box.matrix in matrices]

    def staging(self, matrix: Matrix) -> Staging | None:
        return next((staging for staging in self.stagings if staging.box.matrix == matrix), None)


def vectors_along(problem: Problem, axis: str) -> list[tuple[Vector, int]]:
    """Each half of each vector along an axis."""
    return [
        (vector, half)
        for vector in problem.vectors + problem.scale_vectors
        if vector.axis == axis
        for half in range(2 if vector.pairing else 1)
    ]

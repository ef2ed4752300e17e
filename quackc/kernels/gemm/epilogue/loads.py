"""The pipeline of the epilogue's [m, n] operands.

Beside a deep ring there is room for only a few chunks, and waiting for each of the others would leave the
tensor cores idle. So during the mainloop chunks move on into spare registers, a lap of the buffers at a time,
and those that still do not fit are brought as near as L2. Asked for all at once, they would starve the ring.
"""

from collections.abc import Callable
from functools import partial

from cutlass import Boolean, Int32, cute
from cutlass.cute import arch

from quackc.kernels.common import barriers, tma
from quackc.kernels.gemm.block import Block
from quackc.kernels.gemm.epilogue import buffers, fragment
from quackc.kernels.gemm.epilogue.fragment import Chunk, Planes
from quackc.kernels.gemm.schedule.work import Work


def initialise(block: Block) -> None:
    plan = block.plan
    for index in range(4 * plan.warpgroups * plan.load_depth):
        barriers.initialise(block.barrier(plan.barriers.tile_loaded, index), 1)


class Pipeline:
    """One warp's, for one tile."""

    def __init__(self, block: Block, work: Work, tiles_done: Int32, runs_epilogue: Boolean) -> None:
        self._block, self._work, self._tiles_done, self._runs_epilogue = block, work, tiles_done, runs_epilogue
        self._stagings = block.plan.stagings_of(block.plan.problem.tiles)
        self._chunks, self._depth = fragment.chunks(block.plan), block.plan.load_depth
        self._held: dict[Chunk, list[list[Int32]]] = {}

    def chores(self) -> list[Callable[[], None]]:
        if not self._stagings:
            return []
        depth, held_laps = self._depth, self._block.plan.held_laps
        laps = [self._chunks[first : first + depth] for first in range(0, len(self._chunks), depth)]
        rest = self._chunks[(held_laps + 1) * depth :]
        parts = (rest[: len(rest) // 2], rest[len(rest) // 2 :])
        return [
            partial(self._issue, self._request, laps[0]),
            *(partial(self._hold, laps[lap], laps[lap + 1]) for lap in range(held_laps)),
            *(partial(self._issue, self._prefetch, part) for part in parts if part),
        ]

    def read(self, chunk: Chunk) -> dict[str, Planes]:
        if not self._stagings:
            return {}
        return {
            staging.box.matrix.name: buffers.unpack(self._block, staging, words)
            for staging, words in zip(self._stagings, self._held.get(chunk) or self._take(chunk), strict=True)
        }

    def refill(self, chunk: Chunk) -> None:
        """Reuse a chunk's buffers, once its reads have been fenced."""
        if self._stagings and chunk not in self._held and chunk.number + self._depth < len(self._chunks):
            with arch.elect_one():
                self._request(self._chunks[chunk.number + self._depth])

    def _issue(self, action: Callable[[Chunk], None], chunks: list[Chunk]) -> None:
        def issue() -> None:
            with arch.elect_one():
                for chunk in chunks:
                    action(chunk)

        _only_if(self._runs_epilogue, issue)

    def _hold(self, arrived: list[Chunk], wanted: list[Chunk]) -> None:
        self._held |= {chunk: self._take(chunk) for chunk in arrived}
        barriers.fence_async_proxy()
        arch.sync_warp()
        self._issue(self._request, wanted)

    def _take(self, chunk: Chunk) -> list[list[Int32]]:
        lap, slot = divmod(chunk.number, self._depth)
        laps_a_tile = len(self._chunks[slot :: self._depth])
        barriers.wait(self._barrier(chunk), (self._tiles_done * laps_a_tile + lap) & 1)
        return [buffers.read(self._block, staging, chunk) for staging in self._stagings]

    def _request(self, chunk: Chunk) -> None:
        loaded = self._barrier(chunk)
        barriers.arrive_expecting(loaded, sum(staging.chunk_bytes for staging in self._stagings))
        for staging in self._stagings:
            for tensor_map, at, buffer in buffers.boxes(self._block, staging, self._work, chunk):
                tma.load(buffer, tensor_map, at, loaded, policy=tma.evict_first())

    def _prefetch(self, chunk: Chunk) -> None:
        for staging in self._stagings:
            for tensor_map, at, _ in buffers.boxes(self._block, staging, self._work, chunk):
                tma.prefetch(tensor_map, at)

    def _barrier(self, chunk: Chunk) -> Int32:
        block = self._block
        return block.barrier(block.plan.barriers.tile_loaded, block.warp * self._depth + chunk.number % self._depth)


@cute.jit
def _only_if(condition: Boolean, action: Callable[[], None]) -> None:
    if condition:
        action()

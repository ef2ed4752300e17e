"""Chunks travel between registers and TMA through buffers that each warp has to itself.

No warp waits for another, and tile operands have a pipeline of their own that starts during the mainloop.
"""

from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32
from cutlass.cute import arch

from quackc.families.gemm.plan import STORE_BUFFERS, Plan, Staging
from quackc.kernels.common import barriers, memory, numbers, tma
from quackc.kernels.common.integers import divide
from quackc.kernels.gemm.block import Block
from quackc.kernels.gemm.epilogue import fragment
from quackc.kernels.gemm.epilogue.fragment import Chunk, Planes
from quackc.kernels.gemm.schedule.work import Work, box_coordinates


class _Access(NamedTuple):
    """One instruction's worth of a chunk."""

    offset: Int32
    values: list[tuple[int, int]]  # each one's plane and index, in the order of the words


def initialise(block: Block) -> None:
    for staging in _operands(block.plan)[:1]:
        for index in range(4 * block.plan.warpgroups * staging.depth):
            barriers.initialise(block.barrier(block.plan.barriers.tile_loaded, index), 1)


def prefetch_step(block: Block, steps: Int32) -> Int32:
    """When in the mainloop this warp should prefetch. All at once, they would starve the ring for microseconds."""
    warps = block.plan.tile_warps
    turn = divide(block.warp, warps)[1] * 4 + (arch.block_idx()[0] >> 1 & 3)
    return divide(cutlass.min(steps, 1024) * turn, 5 * warps)[0]  # the last fifth is left for the loads to land


def prefetch(block: Block, work: Work) -> None:
    """Fill the buffers with the first chunks, and bring the others as near as L2."""
    operands = _operands(block.plan)
    if operands:
        with arch.elect_one():
            for chunk in fragment.chunks(block.plan):
                if chunk.number < operands[0].depth:
                    _request(block, work, chunk)
                else:
                    for staging in operands:
                        for tensor_map, at, _ in _boxes(block, staging, work, chunk):
                            tma.prefetch(tensor_map, at)


def read(block: Block, chunk: Chunk, tiles_done: Int32) -> dict[str, Planes]:
    """This chunk of each staged operand."""
    plan, operands = block.plan, _operands(block.plan)
    if operands:
        lap, slot = divmod(chunk.number, operands[0].depth)
        laps_a_tile = len(range(slot, plan.chunks, operands[0].depth))
        barriers.wait(_loaded(block, chunk), (tiles_done * laps_a_tile + lap) & 1)
    return {staging.box.matrix.name: _read(block, staging, chunk) for staging in operands}


def write(block: Block, work: Work, chunk: Chunk, results: dict[str, Planes]) -> None:
    """Store this chunk of each staged output, and reuse the operands' buffers for a later chunk."""
    plan, operands = block.plan, _operands(block.plan)
    outputs = [staging for staging in plan.stagings if staging not in operands]
    if not plan.stagings:
        return
    # A tile whose chunks do not fill whole laps ends on a buffer that the next tile starts with.
    tma.wait_until_read(0 if chunk.number == 0 and plan.chunks % STORE_BUFFERS else STORE_BUFFERS - 1)
    arch.sync_warp()
    for staging in outputs:
        _write(block, staging, chunk, results[staging.box.matrix.name])
    barriers.fence_async_proxy()
    arch.sync_warp()
    with arch.elect_one():
        for staging in outputs:
            add = plan.problem.add_to_output and staging.box.matrix.name == "out"
            for tensor_map, at, buffer in _boxes(block, staging, work, chunk):
                tma.store(tensor_map, at, buffer, tma.cache_policy(block.parameters["out.streamed"] != 0), add)
        tma.commit_stores()
        if operands and chunk.number + operands[0].depth < plan.chunks:
            _request(block, work, fragment.chunks(plan)[chunk.number + operands[0].depth])


def _operands(plan: Plan) -> list[Staging]:
    return [staging for staging in plan.stagings if staging.box.matrix in plan.problem.tiles]


def _loaded(block: Block, chunk: Chunk) -> Int32:
    depth = _operands(block.plan)[0].depth
    return block.barrier(block.plan.barriers.tile_loaded, block.warp * depth + chunk.number % depth)


def _request(block: Block, work: Work, chunk: Chunk) -> None:
    operands, loaded = _operands(block.plan), _loaded(block, chunk)
    barriers.arrive_expecting(loaded, sum(staging.chunk_bytes for staging in operands))
    for staging in operands:
        for tensor_map, at, buffer in _boxes(block, staging, work, chunk):
            tma.load(buffer, tensor_map, at, loaded, policy=tma.cache_policy(block.parameters["out.streamed"] != 0))


def _buffer(block: Block, staging: Staging, chunk: Chunk) -> Int32:
    own = block.shared + block.warp * (staging.depth * staging.chunk_bytes)
    return own + (staging.offset + chunk.number % staging.depth * staging.chunk_bytes)


def _boxes(block: Block, staging: Staging, work: Work, chunk: Chunk) -> list[tuple[Int32, tma.Coordinates, Int32]]:
    """For each half: its tensor map, its coordinates and its buffer."""
    box, matrix = staging.box, staging.box.matrix
    origin = fragment.chunk_origin(block, work, chunk)
    inner, outer = origin[matrix.inner] * matrix.scale(matrix.inner), origin[matrix.outer]
    return [
        (
            block.parameters[f"{matrix.name}.map"],
            box_coordinates(box, work, inner, outer, half),
            _buffer(block, staging, chunk) + half * box.bytes,
        )
        for half in range(matrix.halves)
    ]


def _by_matrices(staging: Staging) -> bool:
    return staging.box.matrix.element_bytes == 2 and not staging.box.matrix.adjacent_pairs


def _transposed(block: Block, staging: Staging) -> bool:
    return staging.box.matrix.inner == block.plan.rows.axis


def _accesses(block: Block, staging: Staging) -> list[_Access]:
    plan, box, matrix = block.plan, staging.box, staging.box.matrix
    transposed, lane = _transposed(block, staging), block.lane
    if _by_matrices(staging):
        count = min(plan.chunk, 16) // 2
        second = lane >> 1 & 8 if count == 8 else 0
        row, column = (lane & 8, second + (lane & 7)) if transposed else (lane & 15, second)
    else:
        count = 1 if transposed else 2
        row, column = fragment.thread_origin(block)

    accesses = []
    for first, (down, across) in list(enumerate(fragment.offsets(plan)))[::count]:
        outer, inner = (column + across, row + down) if transposed else (row + down, column + across)
        offset = memory.swizzled(outer, inner * (matrix.element_bytes * matrix.scale(matrix.inner)), box.pitch)
        for half in range(matrix.halves):
            planes = (0, 1) if matrix.adjacent_pairs else (half,)
            values = [(plane, index) for index in range(first, first + count) for plane in planes]
            accesses.append(_Access(offset + half * box.bytes, values))
    return accesses


def _read(block: Block, staging: Staging, chunk: Chunk) -> Planes:
    matrix, buffer = staging.box.matrix, _buffer(block, staging, chunk)
    found: dict[tuple[int, int], Float32] = {}
    for offset, values in _accesses(block, staging):
        count = len(values) * matrix.element_bytes // 4
        if _by_matrices(staging):
            words = memory.load_matrices(buffer + offset, count, _transposed(block, staging))
        else:
            words = memory.load_shared(buffer + offset, count)
        found.update(zip(values, numbers.unpack(words, matrix.dtype), strict=True))
    indices = range(block.plan.chunk // 2)
    return [[found[plane, index] for index in indices] for plane in range(2 if matrix.pairing else 1)]


def _write(block: Block, staging: Staging, chunk: Chunk, planes: Planes) -> None:
    buffer = _buffer(block, staging, chunk)
    for offset, values in _accesses(block, staging):
        words = numbers.pack([planes[plane][index] for plane, index in values], staging.box.matrix.dtype)
        if _by_matrices(staging):
            memory.store_matrices(buffer + offset, words, _transposed(block, staging))
        else:
            memory.store_shared(buffer + offset, words)

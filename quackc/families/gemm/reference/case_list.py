"""Which calls `quackc check` makes of a gemm op."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from quackc.families.gemm.op import problem_of
from quackc.families.gemm.problem import Problem
from quackc.families.gemm.reference.case_data import CaseSpec, make_case, whole_vectors
from quackc.families.gemm.reference.operands import SCALES, cut_axis
from quackc.model.cases import Case
from quackc.model.signature import Op

LARGEST_TILE = 256
WAVES = 3.3  # of the largest tile, so that some blocks get an odd number of tiles and some an even one


def cases(op: Op, device: torch.device, processors: int, quick: bool) -> Iterator[Case]:
    problem = problem_of(op.options)
    if quick:
        specs = list(_few(problem))
    else:
        specs = [*_shapes(), _waves(problem, processors), *_layouts(problem), *_groups(problem), *_values(problem)]
    if problem.fp8:
        specs = list(map(_deeper, specs))
    if not quick:
        specs += [*_fp8(problem), *_scales(problem), *_four_bit(problem), _long_waves(problem, processors)]
    for number, spec in enumerate(specs):
        yield make_case(op, spec, number, device)


def _deeper(spec: CaseSpec) -> CaseSpec:
    """FP8 takes twice the K to fill a vector, a stage or the ring."""
    return replace(spec, k=2 * spec.k - spec.k % 2 if spec.unaligned else 2 * whole_vectors(spec.k))


def _few(problem: Problem) -> Iterator[CaseSpec]:
    yield CaseSpec("a single row", 1, 24, 8)
    yield CaseSpec("ragged tiles", 136, 264, 72, layout="packed", permuted=problem.grouped)
    yield CaseSpec("odd sizes", 67, 35, 41, layout="packed", unaligned=True)
    yield CaseSpec("K longer than the ring", 138, 136, 2504, transposed_scales=True)  # so that stages are reused


def _shapes() -> Iterator[CaseSpec]:
    """The simplest come first, since a variant's first failure is the one that its record keeps."""
    yield CaseSpec("whole tiles", 256, 256, 128, layout="packed")
    yield CaseSpec("whole clusters", 512, 768, 256, layout="packed")
    yield CaseSpec("a single row", 1, 264, 136)
    yield CaseSpec("a single element", 1, 1, 1, unaligned=True)
    yield CaseSpec("a single step of K", 1, 1, 1)
    yield CaseSpec("less than a tile", 7, 24, 8)
    yield CaseSpec("just short of a small tile", 63, 63, 31)
    yield CaseSpec("just short of a large tile", 255, 255, 127)
    yield CaseSpec("just past a small tile", 65, 129, 65)
    yield CaseSpec("just past a large tile", 257, 257, 129)
    yield CaseSpec("just past a cluster", 1025, 513, 200)
    yield CaseSpec("K far longer than the ring", 136, 264, 5403)
    yield CaseSpec("K = 0", 130, 136, 0)
    yield CaseSpec("M = 0", 0, 136, 64)
    yield CaseSpec("N = 0", 72, 0, 64)
    yield CaseSpec("raster_m", 1100, 776, 40, keywords={"raster_m": 2})
    yield CaseSpec("raster_n", 600, 1288, 40, keywords={"raster_n": 2})
    yield CaseSpec("a raster band wider than the output", 300, 264, 40, keywords={"raster_m": 1000})
    yield CaseSpec("constant weights, short K", 300, 264, 72, keywords={"constant_weights": True})
    yield CaseSpec("constant weights, long K", 16, 520, 2248, keywords={"constant_weights": True})


def _waves(problem: Problem, processors: int) -> CaseSpec:
    count = 1.8 if problem.masked else 3 if problem.batched or problem.varlen == "k" else 1  # batches' worth of rows
    side = math.ceil(math.sqrt(WAVES * processors / count)) * LARGEST_TILE
    columns = side // 2 if problem.epilogue.paired_acc else side
    return CaseSpec("several waves", side - 19, columns - 24, 200, keywords={"constant_weights": True})


def _long_waves(problem: Problem, processors: int) -> CaseSpec:
    """Each tile goes round even the deepest ring, so the next starts at any stage and phase."""
    return replace(_waves(problem, processors), name="several waves and a long K", k=2288 * (1 + problem.fp8))


def _layouts(problem: Problem) -> Iterator[CaseSpec]:
    yield CaseSpec("column slices", 133, 200, 152, layout="sliced")
    yield CaseSpec("outputs left to the library", 136, 264, 72, layout="packed", allocates=True)
    yield CaseSpec("odd sizes", 131, 261, 77, layout="packed", unaligned=True)
    yield CaseSpec("odd strides", 136, 136, 72, layout="odd", unaligned=True)
    yield CaseSpec("odd sizes in padded rows", 67, 133, 205, unaligned=True)
    for matrix in (problem.a, *[problem.b] * (not problem.packing), *problem.outputs, *problem.tiles):
        yield CaseSpec(f"an unaligned {matrix.name}", 136, 136, 200, layouts={matrix.name: "shifted"}, unaligned=True)
    if problem.vectors:
        yield CaseSpec("strided vectors", 133, 200, 72, layouts={vector.name: "strided" for vector in problem.vectors})
    for tile in problem.tiles:
        for output in problem.outputs:
            if (tile.dtype, tile.inner, tile.pairing) == (output.dtype, output.inner, output.pairing):
                yield CaseSpec(f"{tile.name} is {output.name}", 300, 520, 72, aliases={output.name: tile.name})


def _groups(problem: Problem) -> Iterator[CaseSpec]:
    stacked_vectors = tuple(vector.name for vector in problem.vectors if vector.stacked)
    if problem.grouped:
        yield CaseSpec("permuted batches", 140, 136, 200, permuted=True)
    if stacked_vectors:
        yield CaseSpec("vectors with no batch axis", 140, 136, 72, unbatched=stacked_vectors)
        yield CaseSpec("vectors with batch stride 0", 140, 136, 72, shared=stacked_vectors)
    if problem.batched:
        yield CaseSpec("one batch", 140, 136, 72, batches=1)
        yield CaseSpec("no batches", 140, 136, 72, batches=0)
        yield CaseSpec("many batches", 20, 40, 24, batches=150, permuted=True)
        yield CaseSpec("a with batch stride 0", 140, 136, 72, shared=("a",))
        yield CaseSpec("b with batch stride 0", 140, 136, 72, shared=("b",))
        yield CaseSpec("b with no batch axis", 140, 136, 72, unbatched=("b",))
    if problem.masked:
        edges = (64, 128, 256, 63, 65, 127, 129, 255, 257, 264)
        yield CaseSpec("empty and tiny counts", 140, 136, 72, counts=(0, 1, 0, 0, 129, 7, 0, 0))
        yield CaseSpec("only empty counts", 140, 136, 72, counts=(0, 0, 0))
        yield CaseSpec("counts at tile edges", 264, 136, 72, counts=edges, permuted=True)
        yield CaseSpec("counts out of range", 140, 136, 72, counts=(141, -1, 30, 2**31 - 1, -(2**31), 5))
        yield CaseSpec("far more rows than expected", 600, 136, 72, keywords={"expected_m": 1})
        yield CaseSpec("far fewer rows than expected", 600, 136, 72, counts=(2, 0, 9), keywords={"expected_m": 10**6})
    if cut_axis(problem):
        many = tuple(group * 37 % 23 * (group % 5 != 2) for group in range(131))
        yield CaseSpec("one group", 140, 136, 72, groups=(200,))
        yield CaseSpec("empty and tiny groups", 140, 136, 72, groups=(0, 1, 0, 0, 129, 7, 0, 0))
        yield CaseSpec("only empty groups", 140, 136, 72, groups=(0, 0, 0), outside=(8, 30))
        yield CaseSpec("groups at tile edges", 72, 136, 72, groups=(64, 128, 256, 63, 65, 127, 129, 255, 257, 513))
        yield CaseSpec("groups that cover part of the axis", 140, 136, 72, groups=(70, 0, 3, 150), outside=(13, 301))
        yield CaseSpec("many groups", 40, 72, 40, groups=many)
        yield CaseSpec("many permuted groups", 40, 72, 40, groups=many, outside=(5, 9), permuted=True)
    if problem.gather:
        yield CaseSpec("a short source", 300, 136, 200, source=5)


def _values(problem: Problem) -> Iterator[CaseSpec]:
    yield CaseSpec("full-precision values", 200, 264, 136, exact=False)
    yield CaseSpec("one NaN in a", 140, 136, 72, nan_in_a=True)
    steps = (node for output in problem.epilogue.outputs for node in output.value.steps())
    scalings = {tuple(str(argument.value) for argument in node.arguments) for node in steps if node.op == "scale"}
    for scalar, tile in sorted(scalings):
        for on_device in False, True:
            name = f"{scalar} = 0{' on the device' * on_device} and {tile} is NaN"
            yield CaseSpec(name, 140, 136, 72, keywords={scalar: 0.0}, all_nan=(tile,), on_device=on_device)
    if problem.stochastic:
        yield CaseSpec("random rounding", 520, 520, 40, exact=False, on_device=True, seeded=True)


def _fp8(problem: Problem) -> Iterator[CaseSpec]:
    if problem.fp8:
        yield CaseSpec("full-precision values, short K", 72, 136, 16, exact=False, exact_scales=False)
    if problem.promotes:  # each eighth of K has a huge block and then a small one, so no split hides a fault
        yield CaseSpec("small sums after huge ones", 72, 128, 4096, cancelling=True)
    if any(output.quantised for output in problem.outputs):
        yield CaseSpec("blocks of zeros", 140, 400, 144, zero_rows=True)
        yield CaseSpec("three whole blocks", 136, 384, 144)
        for columns in 144, 320:
            unaligned = problem.scaling == "block" and problem.b.pairing == "concat"
            yield CaseSpec(f"a last block of {columns % 128} columns", 136, columns, 144, unaligned=unaligned)


def _scales(problem: Problem) -> Iterator[CaseSpec]:
    if problem.scaling:
        yield CaseSpec("full-precision scales", 136, 264, 400, exact_scales=False)
    if problem.scaling == "row":
        yield CaseSpec(
            "scales as columns", 133, 200, 144, scale_layout="packed", column_scales=True, transposed_scales=False
        )
        yield CaseSpec("b's scales as a row", 133, 200, 144, row_scales=True)
        yield CaseSpec("scales as columns of wider tensors", 133, 200, 144, column_scales=True, transposed_scales=False)
    if problem.scaling in ("row", "block") and problem.batched:
        yield CaseSpec("b and its scales with no batch axis", 140, 136, 272, unbatched=("b", "b_scale"))
        yield CaseSpec("scales with batch stride 0", 140, 136, 272, shared=SCALES)
    if problem.scaling or any(output.quantised for output in problem.outputs):
        for transposed in False, True:
            order = "transposed " * transposed
            for layout in "packed", "padded", "strided":
                yield CaseSpec(
                    f"{layout} {order}scales", 133, 264, 656, scale_layout=layout, transposed_scales=transposed
                )
    if problem.scaling == "block":
        for m in 536, 539:  # whose groups start within a vector
            yield CaseSpec(f"{m} transposed scales a block", m, 264, 2448, transposed_scales=True)
        paired = problem.epilogue.paired_acc
        for n in 576, 640, 2112, *(384, 272) * paired:
            unaligned = problem.b.pairing == "concat"
            yield CaseSpec(f"N = {n}", 72, n // (1 + paired), 400, layout="packed", unaligned=unaligned)


def _four_bit(problem: Problem) -> Iterator[CaseSpec]:
    if not problem.packing:
        return
    yield CaseSpec("full-precision scales", 40, 264, 416, exact=False, exact_scales=False)
    yield CaseSpec("the least scales", 160, 136, 160, extreme="least")
    yield CaseSpec("the greatest scales", 160, 136, 160, extreme="greatest")
    yield CaseSpec("scales on both sides of the fusing limit", 1312, 264, 1312, extreme="fusible")
    yield CaseSpec("K = 2880", 24, 360, 2880, keywords={"constant_weights": True})
    if problem.batched:
        yield CaseSpec("b and its scales with no batch axis", 140, 136, 288, unbatched=("b", "b_scale"))

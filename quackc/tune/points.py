"""The points to tune at, from models and from shapes."""

import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from quackc.families.gemm.models import layers, model_dtype
from quackc.families.gemm.op import make_op, problem_of
from quackc.model.errors import BadCall
from quackc.model.manifest import Manifest
from quackc.model.tuning import Winner, span

M_POINTS = (1, 8, 16, 32, 64, 128, 192, 256, 384, 512, 704, 1024, 1536, 2048, 4096, 8192)
DEFAULT_OP = "gemm_bf16_kkn_none"


class Point(NamedTuple):
    """An op, and a size for each of its tuning axes."""

    op: str
    exact: tuple[tuple[str, int], ...]  # axes and their sizes
    axis: str  # the ranged one
    size: int

    @classmethod
    def gemm(cls, op: str, m: int, n: int, k: int) -> "Point":
        return cls(op, (("n", n), ("k", k)), "m", m)

    @property
    def sizes(self) -> dict[str, int]:
        return {**dict(self.exact), self.axis: self.size}

    def __str__(self) -> str:
        return " ".join([self.op, *(f"{axis}={size}" for axis, size in self.sizes.items())])


def tunable_ops(manifest: Manifest) -> list[str]:
    """Those that there are operands to time with."""
    return [op["id"] for op in manifest["ops"] if op["family"] == "gemm" and not problem_of(op["options"]).grouped]


def matching_ops(manifest: Manifest, patterns: Sequence[str]) -> list[str]:
    ops = tunable_ops(manifest)
    for pattern in patterns:
        if not any(fnmatchcase(op, pattern) for op in ops):
            offer = f"It has: {', '.join(ops)}" if ops else "Batched and grouped ops cannot be tuned"
            raise BadCall(f"The bundle has no dense op that matches {pattern}. {offer}.")
    return [op for op in ops if not patterns or any(fnmatchcase(op, pattern) for pattern in patterns)]


def model_points(
    manifest: Manifest, config: str | os.PathLike[str], tp: int = 1, m: Sequence[int] = M_POINTS
) -> list[Point]:
    """A model's dense layers, each plain and with the fused epilogues that the bundle has for it."""
    path = Path(config, "config.json") if os.path.isdir(config) else config
    plain, ops = make_op({"dtype": model_dtype(path)}, {}).id, tunable_ops(manifest)
    points = [
        Point.gemm(op, rows, layer.n, layer.k)
        for layer in layers(path, tp)
        for epilogue in layer.epilogues
        if (op := plain.removesuffix("none") + epilogue) in ops
        for rows in m
    ]
    if not points:
        raise BadCall(f"{path} needs the op {plain}, which the bundle lacks. Add it to the spec.")
    return points


def shape_points(manifest: Manifest, shape: str, ops: Sequence[str] = (), m: Sequence[int] = M_POINTS) -> list[Point]:
    """`shape` is MxNxK, or NxK for every M. `ops` are globs; the default is the plain bf16 op."""
    if not re.fullmatch(r"[1-9][0-9]{0,8}(x[1-9][0-9]{0,8}){1,2}", shape.lower()):
        raise BadCall(f"{shape[:80]} is not a shape. Write MxNxK, or NxK for every M, such as 6144x4096.")
    *given, n, k = map(int, shape.lower().split("x"))
    return [Point.gemm(op, rows, n, k) for op in matching_ops(manifest, ops or [DEFAULT_OP]) for rows in given or m]


def file_points(manifest: Manifest, path: Path, ops: Sequence[str], m: Sequence[int]) -> list[Point]:
    """Each line has a shape, and then any globs to use in place of `ops`."""
    points = []
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        if words := line.partition("#")[0].split():
            try:
                points += shape_points(manifest, words[0], words[1:] or ops, m)
            except BadCall as error:
                raise BadCall(f"{path}:{number}: {error}") from None
    if not points:
        raise BadCall(f"{path} lists no shape")
    return points


def points_behind(winner: Winner) -> Iterator[Point]:
    """The points at which an entry is measured again: its last, and the usual ones within it."""
    exact = tuple((axis, size) for axis, size in winner["sizes"].items() if isinstance(size, int))
    (axis,), (least, most) = winner["sizes"].keys() - dict(exact).keys(), span(winner)
    return (Point(winner["op"], exact, axis, size) for size in (*M_POINTS, most) if least <= size <= most)

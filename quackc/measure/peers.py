"""Other people's kernels, each offered by a Python file."""

import contextlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from quackc.measure.shapes import Shape
from quackc.measure.timing import Call
from quackc.measure.workload import SpotCheck
from quackc.model.signature import Op

UNFUSED = Path(__file__).with_name("unfused.py")


class Peer:
    """A file with `candidates(op, m, n, k)`, which gives named functions of the op's operands."""

    def __init__(self, path: Path) -> None:
        loader = importlib.machinery.SourceFileLoader(f"quackc_peer_{path.stem}", str(path))
        spec = importlib.util.spec_from_loader(loader.name, loader)
        assert spec
        module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
        with contextlib.redirect_stdout(sys.stderr):  # stdout is the report's
            loader.exec_module(module)
        self.name: str = getattr(module, "NAME", path.stem)
        self._tolerance: float = getattr(module, "TOLERANCE", 0)
        self._candidates = module.candidates

    def candidates(self, op: Op, shape: Shape) -> Mapping[str, Callable[..., object]]:
        return dict(self._candidates(op, shape.m, shape.n, shape.k))

    def check(self, op: Op, operands: Mapping[str, Any]) -> SpotCheck:
        return SpotCheck(op, operands, self._tolerance)


load_peer = cache(Peer)


def rotating(candidate: Callable[..., object], operands: Mapping[str, Any]) -> Call:
    turns = [{**operands, "b": weight} for weight in operands["b"]]
    return lambda place: candidate(**turns[place % len(turns)])


def try_out(call: Call, check: SpotCheck) -> str | None:
    """What a rival does wrong, if anything."""
    check.reset()
    try:
        call(0)
    except Exception as error:
        return describe(error)
    return check.fault()


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]

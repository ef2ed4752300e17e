"""Racing a bundle's dense gemm ops against cuBLAS, and against the plain op, on one shape."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from quackc.measure.calls import spell_call
from quackc.measure.lineup import Lineup, product_of
from quackc.measure.report import Result
from quackc.measure.shapes import Shape
from quackc.measure.timing import Call, Clock, Timing, race
from quackc.measure.workload import MOST_COPIES, ROTATION_BYTES, SpotCheck, Workload
from quackc.model.errors import QuackcError
from quackc.model.signature import Op

# What an H100 SXM reaches at best, each microsecond.
PEAK_FLOPS = 800e6
PEAK_BYTES = 3.0e6
CHAIN_MICROSECONDS = 2000


@dataclass(frozen=True)
class Bench:
    library: Any
    lineup: Lineup
    rounds: int
    constant_weights: bool = False
    device: str = "cuda"
    clock: Clock | None = None
    rotation_bytes: int = ROTATION_BYTES

    def run(self, shape: Shape) -> list[Result]:
        """One race. An op that refuses the shape or gives a wrong result is reported, and not timed."""
        workload = Workload(shape, torch.device(self.device), self.rotation_bytes)
        rivals: dict[str, Call] = {}
        results = [self._enter(op, workload, rivals) for op in self.lineup.ops]
        if rivals:
            longest = max(result.limit_us for result in results)
            laps = min(math.ceil(CHAIN_MICROSECONDS / (longest * workload.copies)), MOST_COPIES // workload.copies)
            timings = race(rivals, laps * workload.copies, self.rounds, self.clock)
            for op, result in zip(self.lineup.ops, results, strict=True):
                self._fill_in(op, result, timings)
        return results

    def _enter(self, op: Op, workload: Workload, rivals: dict[str, Call]) -> Result:
        operands = workload.operands(op)
        result = Result(op.id, workload.shape, _limit(op, workload.shape, operands), operands["b"].nbytes)
        if self.constant_weights:
            operands["constant_weights"] = True
        calls = [spell_call(op, "linear", {**operands, "b": weight}) for weight in operands["b"]]
        try:
            result.variant = self.library._choose("linear", *calls[0][0], **calls[0][1])
        except QuackcError as refusal:
            result.refusal = str(refusal)
            return result
        check = SpotCheck(op, operands)
        for variant in (None, *self.lineup.forced.get(op.id, ())):
            call = self._ours(calls, variant)
            check.reset()
            try:
                call(0)
            except QuackcError:
                if variant:  # its alignment rules leave this shape to others
                    continue
                raise
            if fault := check.fault():
                result.faults[variant or str(result.variant)] = fault
            else:
                rivals[variant or op.id] = call
        if op.id in rivals:
            rivals.setdefault(_peer_name(op), _cublas(op, workload))
        return result

    def _ours(self, calls: Sequence[tuple[list[Any], dict[str, Any]]], variant: str | None) -> Call:
        forced = {"variant": variant} if variant else {}

        def call(place: int) -> object:
            arguments, keywords = calls[place % len(calls)]
            return self.library.linear(*arguments, **keywords, **forced)

        return call

    def _fill_in(self, op: Op, result: Result, timings: Mapping[str, Timing]) -> None:
        result.variants = {name: timings[name] for name in self.lineup.forced.get(op.id, ()) if name in timings}
        if op.id in timings:
            result.ours, result.cublas = timings[op.id], timings[_peer_name(op)]
            result.plain = timings.get(self.lineup.plain.get(op.id, ""))


def _peer_name(op: Op) -> str:
    return f"cuBLAS {product_of(op).id}"


def _cublas(op: Op, workload: Workload) -> Call:
    """The bare product, in the op's layout and dtypes."""
    operands = workload.operands(product_of(op))
    a, out, weights = operands["a"], operands["out"], [weight.T for weight in operands["b"]]
    if out.dtype == torch.float32 and out.is_cuda:
        return lambda place: torch.mm(a, weights[place % len(weights)], out_dtype=torch.float32, out=out)
    if out.dtype != a.dtype:  # cuBLAS cannot go from one 16-bit type to the other
        out = torch.empty_strided(out.shape, out.stride(), dtype=a.dtype, device=a.device)
    return lambda place: torch.mm(a, weights[place % len(weights)], out=out)


def _limit(op: Op, shape: Shape, operands: Mapping[str, Any]) -> float:
    """Microseconds for the arithmetic or for moving each tensor once, whichever is more."""
    once = {**operands, "b": operands["b"][0]}
    moved = sum(once[tensor.name].nbytes * (1 + (tensor.role == "update")) for tensor in op.tensors)
    return float(max(2 * shape.m * shape.n * shape.k / PEAK_FLOPS, moved / PEAK_BYTES))

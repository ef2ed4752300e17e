"""Checking and timing the variants of a dense gemm op, inside a process that may not survive them."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from quackc.measure.calls import spell_call
from quackc.measure.gpu import Gpu
from quackc.measure.shapes import Shape
from quackc.measure.timing import Call, Clock, race
from quackc.measure.verdicts import Failure, Step, Timed
from quackc.measure.workload import ROTATION_BYTES, SpotCheck, Workload
from quackc.model.errors import QuackcError
from quackc.model.manifest import Manifest
from quackc.model.signature import Op
from quackc.tune.search import Race
from quackc.tune.track import EVERYONE, Order, Timer

LONGEST_CHAIN = 256  # capturing more short calls than this would take longer than timing them


class Pace(NamedTuple):
    chain_us: float
    rounds: int
    least_rounds: int  # where one call outlasts a chain, rounds are given up instead


PACES = {"heat": Pace(1000, 5, 3), "final": Pace(1500, 15, 7)}


class Referee:
    clock: Clock | None = None
    rotation_bytes = ROTATION_BYTES

    def __init__(self, library: Any, manifest: Manifest, gpu: Gpu, constant_weights: bool, timer: Timer | None) -> None:
        self.gpu = gpu
        self._library, self._constant_weights, self._timer = library, constant_weights, timer
        self._ops = {entry["id"]: entry for entry in manifest["ops"]}
        self._workload: Workload | None = None
        self._operands: dict[str, Any] = {}
        self._check: SpotCheck | None = None

    def prepare(self, order: Order) -> None:
        point = order.race.point
        self._op = op = Op.from_json(self._ops[point.op])
        self._operands, self._check = {}, None
        shape = Shape(order.largest, point.sizes["n"], point.sizes["k"])
        if not self._workload or self._workload.shape != shape:
            self._workload = Workload(shape, torch.device(self.gpu.device), self.rotation_bytes)
        whole = self._workload.operands(op)
        rows = {tensor.name: whole[tensor.name][: point.size] for tensor in op.tensors if tensor.axes[0] == "m"}
        self._operands = {**whole, **rows, "constant_weights": self._constant_weights}
        if order.race.stage == "heat":
            self._check = SpotCheck(op, self._operands)

    def check(self, order: Order) -> Iterator[Step | Failure | Timed]:
        spelled = [spell_call(self._op, "linear", {**self._operands, "b": weight}) for weight in self._operands["b"]]
        rivals = {variant: self._call(spelled, variant) for variant in order.race.variants}
        for variant, call in rivals.items() if self._check else ():
            yield Step(variant)
            if fault := self._fault(call):
                self._workload = None  # it may have spoilt the inputs too
                yield Failure(variant, fault)
                return
        alone = order.apart or self._timer
        for step in rivals if alone else [EVERYONE]:
            yield Step(step)
            self._restore()
            for variant, us in self._time({step: rivals[step]} if alone else rivals, order.race).items():
                yield Timed(variant, us)

    def _call(self, spelled: list[tuple[list[Any], dict[str, Any]]], variant: str) -> Call:
        def call(place: int) -> object:
            arguments, keywords = spelled[place % len(spelled)]
            return self._library.linear(*arguments, **keywords, variant=variant)

        return call

    def _fault(self, call: Call) -> str | None:
        assert self._check
        self._check.reset()
        try:
            call(0)
        except QuackcError as refusal:
            return f"refused: {refusal}"
        return self._check.fault()

    def _restore(self) -> None:
        for tensor in self._op.tensors:
            if tensor.role == "update":
                self._operands[tensor.name].fill_(1)

    def _time(self, rivals: Mapping[str, Call], asked: Race) -> dict[str, float]:
        if self._timer:
            ((variant, call),), places = rivals.items(), itertools.count()
            us = float(self._timer(lambda: call(next(places))))
            if not 0 < us < math.inf:
                raise QuackcError(f"the timer returned {us}, and must return a positive number of microseconds")
            return {variant: us}
        pace, call_us, copies = PACES[asked.stage], max(asked.expected_us, 1), len(self._operands["b"])
        length = min(math.ceil(pace.chain_us / call_us), LONGEST_CHAIN)
        if length > copies:  # whole laps, so that no run starts on the weight that the last one left in L2
            length -= length % copies
        rounds = max(round(pace.rounds * min(pace.chain_us / call_us, 1)), pace.least_rounds)
        return {variant: timing.median for variant, timing in race(rivals, length, rounds, self.clock).items()}

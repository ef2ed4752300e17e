"""Racing a bundle's dense gemm ops against their rivals, on one shape."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from quackc.measure.calls import spell_call
from quackc.measure.lineup import CUBLAS, PLAIN, Lineup, product_of
from quackc.measure.peers import load_peer, rotating, try_out
from quackc.measure.report import Result, Rival
from quackc.measure.selection import Pick
from quackc.measure.shapes import Shape
from quackc.measure.timing import Call, Timing
from quackc.measure.track import Track, limit
from quackc.measure.workload import SpotCheck, Workload
from quackc.model.errors import QuackcError
from quackc.model.signature import Op


@dataclass(frozen=True)
class Mode:
    """One way to call the bundle."""

    library: Any
    constant_weights: bool

    def choice(self, op: Op, operands: Mapping[str, Any]) -> str:
        arguments, keywords = self._spelled(op, operands)[0]
        return str(self.library.explain("linear", *arguments, **keywords).variant)

    def call(self, op: Op, operands: Mapping[str, Any], variant: str | None = None) -> Call:
        turns = self._spelled(op, {**operands, "variant": variant} if variant else operands)

        def call(place: int) -> object:
            arguments, keywords = turns[place % len(turns)]
            return self.library.linear(*arguments, **keywords)

        return call

    def _spelled(self, op: Op, operands: Mapping[str, Any]) -> list[tuple[list[Any], dict[str, Any]]]:
        promise = {"constant_weights": True} if self.constant_weights else {}
        return [spell_call(op, "linear", {**operands, **promise, "b": weight}) for weight in operands["b"]]


@dataclass
class _Entry:
    """An op's part in a race."""

    op: Op
    result: Result
    calls: dict[str, Call] = field(default_factory=dict)  # by their names in the race
    rivals: dict[str, tuple[str, str | None]] = field(default_factory=dict)  # each one's name there, and its choice

    def admit(self, rival: str, choice: str, call: Call, check: SpotCheck) -> None:
        if fault := try_out(call, check):
            self.result.rival_faults[f"{rival} {choice}"] = fault
        else:
            self.calls[f"{rival} {self.op.id}"] = call
            self.rivals[rival] = f"{rival} {self.op.id}", choice

    def fill_in(self, timings: Mapping[str, Timing], forced: Sequence[str]) -> None:
        self.result.ours = timings.get(self.op.id)
        self.result.variants = {name: timings[name] for name in forced if name in timings}
        for rival, (name, choice) in self.rivals.items():
            if name in timings:
                self.result.rivals[rival] = Rival(timings[name], choice)


@dataclass(frozen=True)
class Bench:
    ours: Mode
    other_modes: Mapping[str, Mode]
    lineup: Lineup
    track: Track
    rounds: int

    def run(self, shape: Shape, picks: Sequence[Pick] = ()) -> list[Result]:
        """One race. Whoever refuses the shape or gives a wrong result is reported, and not timed."""
        workload = self.track.workload(shape)
        entries = [self._enter(op, workload, picks) for op in self.lineup.ops_for(shape)]
        if calls := {name: call for entry in entries for name, call in entry.calls.items()}:
            timings = self.track.race(calls, workload, self.rounds)
            for entry in entries:
                entry.fill_in(timings, self.lineup.forced.get(entry.op.id, ()))
        return [entry.result for entry in entries]

    def _enter(self, op: Op, workload: Workload, picks: Sequence[Pick]) -> _Entry:
        operands = workload.operands(op)
        entry = _Entry(op, Result(op.id, workload.shape, limit(op, workload), operands["b"].nbytes))
        try:
            entry.result.variant = self.ours.choice(op, operands)
        except QuackcError as refusal:
            entry.result.refusal = str(refusal)
            return entry
        check = SpotCheck(op, operands)
        self._enter_variants(entry, operands, check)
        if op.id not in entry.calls:
            return entry
        bare = f"{CUBLAS} {product_of(op).id}"  # one name for all the ops of a layout, which so share its time
        entry.calls[bare], entry.rivals[CUBLAS] = _cublas(op, workload), (bare, None)
        if op.id in self.lineup.plain:
            entry.rivals[PLAIN] = self.lineup.plain[op.id], None
        for pick in picks:
            if (pick.contest.op.id, pick.contest.shape) == (op.id, workload.shape):
                _enter_peer(entry, pick, operands)
        for name, mode in self.other_modes.items():
            try:
                entry.admit(name, mode.choice(op, operands), mode.call(op, operands), check)
            except QuackcError as refusal:
                entry.result.rival_faults[name] = f"refused: {refusal}"
        return entry

    def _enter_variants(self, entry: _Entry, operands: Mapping[str, Any], check: SpotCheck) -> None:
        for variant in (None, *self.lineup.forced.get(entry.op.id, ())):
            call = self.ours.call(entry.op, operands, variant)
            check.reset()
            try:
                call(0)
            except QuackcError:
                if variant:  # its alignment rules leave this shape to others
                    continue
                raise
            if fault := check.fault():
                entry.result.faults[variant or str(entry.result.variant)] = fault
            else:
                entry.calls[variant or entry.op.id] = call


def _enter_peer(entry: _Entry, pick: Pick, operands: Mapping[str, Any]) -> None:
    entry.result.rival_faults |= {f"{pick.name} {name}".strip(): fault for name, fault in pick.faults.items()}
    if pick.winner:
        peer = load_peer(pick.contest.peer)
        candidate = peer.candidates(entry.op, pick.contest.shape)[pick.winner]
        entry.admit(pick.name, pick.winner, rotating(candidate, operands), peer.check(entry.op, operands))


def _cublas(op: Op, workload: Workload) -> Call:
    """The bare product, in the op's layout and dtypes."""
    operands = workload.operands(product_of(op))
    a, out, weights = operands["a"], operands["out"], [weight.T for weight in operands["b"]]
    if out.dtype == torch.float32 and out.is_cuda:
        return lambda place: torch.mm(a, weights[place % len(weights)], out_dtype=torch.float32, out=out)
    if out.dtype != a.dtype:  # cuBLAS cannot go from one 16-bit type to the other
        out = torch.empty_strided(out.shape, out.stride(), dtype=a.dtype, device=a.device)
    return lambda place: torch.mm(a, weights[place % len(weights)], out=out)

"""The installed wheels, and the choice of one for each step, which needs neither weights nor a GPU."""

import functools
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quackc.model.errors import QuackcError
from quackc.model.manifest import manifest_bytes, parse_manifest
from quackc.model.signature import Op
from quackc.model.triton_entry import FAMILY
from quackc.runtime import Library
from quackc.runtime.outline import read_outline
from quackc.runtime.untuned import is_general
from quackc.torch.operators import NAMESPACE
from quackc.torch.signatures import Signature
from quackc.triton import install
from quackc.vllm.formats import LeftAlone
from quackc.vllm.steps import empty_scales

TOKENS = (1, 16, 64, 512, 4096)  # at which a step is rehearsed
_USUAL_SM_COUNT = 132


def is_strict() -> bool:
    return os.environ.get("QUACKC_STRICT", "").strip().lower() not in ("", "0", "false", "no", "off")


class Offer(NamedTuple):
    """A wheel, as it shows itself to the copy of the plug-in that serves. Later releases may only add fields."""

    name: str
    folder: str
    load: Callable[..., Any]
    error: type[Exception]


def offer(folder: str, name: str) -> Offer:
    return Offer(name, folder, functools.cache(functools.partial(Library, folder)), QuackcError)


def serve_triton(offered: Offer) -> Any:
    """This comes before vLLM imports its kernels, some of which start Triton's driver. None if there are none."""
    try:
        has_kernels = any(op["family"] == FAMILY for op in read_outline(offered.folder)["ops"])
    except QuackcError:
        return None  # which is told when a model is built
    return install(offered.load(), strict=is_strict()) if has_kernels else None


class Gpu(NamedTuple):
    gpu: str
    sm_count: int
    capability: tuple[int, int]


class Wheel:
    def __init__(self, offered: Offer, batch_invariant: bool, gpu: Gpu | None) -> None:
        text = manifest_bytes(offered.folder)
        manifest = parse_manifest(text, offered.folder)
        self.name, self.error = offered.name, offered.error
        self.lib = offered.load(batch_invariant=batch_invariant)
        self.digest = hashlib.sha256(text + bytes(batch_invariant)).hexdigest()[:12]
        self.gpu = gpu or _supposed_gpu(manifest)
        self.general = {variant["id"] for variant in manifest["variants"] if is_general(variant)}
        ops = [Op.from_json(entry) for entry in manifest["ops"] if entry["family"] != FAMILY]
        self.signatures = {name: Signature(name, ops) for name in {each.name for op in ops for each in op.functions}}


def _supposed_gpu(manifest: dict[str, Any]) -> Gpu:
    """Where there is none: the GPU that the bundle was tuned on, or else one of its first architecture."""
    archs = {variant["id"]: variant["arch"] for variant in manifest["variants"]}
    winner: dict[str, Any] = next(iter(manifest.get("tuning", ())), {})
    major, minor = divmod(int(archs[winner.get("variant", next(iter(archs)))][3:].rstrip("af")), 10)
    return Gpu(winner.get("gpu", ""), winner.get("sm_count", _USUAL_SM_COUNT), (major, minor))


class _Rehearsal:
    """Stands in for a wheel's library, on meta tensors, and counts the calls for which it is tuned."""

    def __init__(self, wheel: Wheel) -> None:
        self._wheel, self.tuned = wheel, 0

    def __getattr__(self, function: str) -> Callable[..., Any]:
        return functools.partial(self._call, function)

    def _call(self, function: str, /, *args: Any, **kwargs: Any) -> Any:
        wheel = self._wheel
        if function not in wheel.signatures:
            raise LeftAlone(f"{wheel.name} has no {function} kernels")
        given = {str(place): value for place, value in enumerate(args)} | kwargs
        given = {key: value for key, value in given.items() if value is not None}
        obstacle = f"{wheel.name} has no op for {function}({', '.join(map(_described, given.items()))})"
        for overload in wheel.signatures[function].overloads(given):
            op = overload.op
            absent = {axis: 0 for tensor in op.tensors for axis in tensor.axes if axis not in op.derived}
            try:
                found = wheel.lib.explain_sizes(op.id, absent | overload.sizes(given), **wheel.gpu._asdict())
            except wheel.error as refusal:
                obstacle = f"{wheel.name}: {refusal}"
                continue
            if found.variant is None:
                obstacle = f"{wheel.name} cannot serve {op.id} here: {found.candidates[0].obstacle}"
                continue
            chosen = next(each for each in found.candidates if each.variant == found.variant)
            rivals = {each.variant for each in found.candidates if not each.obstacle and each.proved >= chosen.proved}
            if rivals <= wheel.general:
                raise LeftAlone(f"{wheel.name} has only the slow general kernel of {op.id} for its shape")
            self.tuned += chosen.tuned
            new, keys = iter(overload.new_outputs(given)), [overload.key(name, given) for name in overload.results]
            results = tuple(given[key] if key in given else next(new) for key in keys)
            return results if len(results) > 1 else results[0]
        raise LeftAlone(obstacle, fault=True)


def _described(argument: tuple[str, Any]) -> str:
    key, value = argument
    text = f"{value.dtype}{list(value.shape)}" if isinstance(value, Tensor) else str(value)
    return ("" if key.isdigit() else f"{key}=") + text.removeprefix("torch.")


class Call(NamedTuple):
    """A function of steps.py, its keywords, and its tensors for any number of tokens."""

    function: Callable[..., tuple[Tensor, ...]]
    options: dict[str, Any]
    tensors: Callable[[int], Sequence[Tensor | None]]

    def rehearse(self, lib: _Rehearsal, tokens: int) -> tuple[Tensor, ...]:
        return self.function(lib, *self.tensors(tokens), **self.options)


def meta(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


class Step:
    """A call, bound to the wheel that serves it. Layers of one shape share it, so that their graphs are the same."""

    def __init__(self, key: str, wheel: Wheel, call: Call) -> None:
        self.key, self.wheel, self.options = key, wheel.name, call.options
        self.run = functools.partial(call.function, wheel.lib, **call.options)
        self.example_results = call.rehearse(_Rehearsal(wheel), TOKENS[-1])

    def __call__(self, *tensors: Tensor | None) -> Sequence[Tensor]:
        if torch.compiler.is_compiling():
            results: list[Tensor] = _traced(list(tensors), self.key)
            return results
        return self.run(*tensors)

    def empty_results(self, x: Tensor) -> list[Tensor]:
        def empty(like: Tensor) -> Tensor:
            if like.stride(1) != 1:
                return empty_scales(x, like.shape[1])
            return x.new_empty((x.shape[0], like.shape[1]), dtype=like.dtype)

        return list(map(empty, self.example_results))


STEPS: dict[str, Step] = {}  # for good: compiled graphs find them by key
OPERATORS = torch.library.Library(NAMESPACE, "FRAGMENT")  # type: ignore[no-untyped-call]


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    OPERATORS.define(name + schema, tags=(torch.Tag.needs_exact_strides,))  # type: ignore[no-untyped-call]
    OPERATORS.impl(name, run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=OPERATORS)
    return getattr(getattr(torch.ops, NAMESPACE), name).default


_traced = define(
    "vllm_step",
    "(Tensor?[] tensors, str key) -> Tensor[]",
    lambda tensors, key: STEPS[key].run(*tensors),
    lambda tensors, key: STEPS[key].empty_results(tensors[0]),
)


class Wheels:
    def __init__(self, wheels: Sequence[Wheel]) -> None:
        self.wheels = wheels
        self._chosen: dict[str, Step | LeftAlone] = {}

    def choose(self, *calls: Call) -> Step:
        """The first of these calls that a wheel serves: the wheel that is most tuned for it, or else the first."""
        refusals = []
        for call in calls:
            shapes = [each if each is None else f"{each.dtype}{list(each.shape)}" for each in call.tensors(1)]
            text = json.dumps([call.function.__name__, call.options, shapes], default=str)
            if text not in self._chosen:
                self._chosen[text] = self._best(call, text)
            if isinstance(found := self._chosen[text], Step):
                return found
            refusals.append(found)
        raise LeftAlone(str(refusals[-1]), refusals[-1].fault)

    def _best(self, call: Call, text: str) -> Step | LeftAlone:
        tuned, refusals = {}, []
        for wheel in self.wheels:
            rehearsal = _Rehearsal(wheel)
            try:
                for tokens in TOKENS:
                    call.rehearse(rehearsal, tokens)
                tuned[wheel] = rehearsal.tuned
            except LeftAlone as refusal:
                refusals.append(refusal)
        if not tuned:
            return LeftAlone(
                "; ".join(map(str, refusals)) or "no wheel can be read", any(refusal.fault for refusal in refusals)
            )
        wheel = max(tuned, key=tuned.__getitem__)
        key = f"{call.function.__name__}_{hashlib.sha256((wheel.digest + text).encode()).hexdigest()[:12]}"
        STEPS[key] = Step(key, wheel, call)
        return STEPS[key]

    def digest(self) -> str:
        """Of the bundles, and of the code that calls them."""
        sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
        return hashlib.sha256(b"".join([*sources, *(wheel.digest.encode() for wheel in self.wheels)])).hexdigest()

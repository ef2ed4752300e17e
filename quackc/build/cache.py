"""Audited cubins, kept under a hash of everything that went into them."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from quackc.build.files import write_atomically
from quackc.build.sources import Sources
from quackc.model.family import Variant

# Besides a variant's own modules: the one that compiles it, and the one whose verdict is cached with it.
_COMMON_MODULES = ("quackc.kernels.common.tracing", "quackc.build.audit")


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    resources: dict[str, int]


def cache_key(variant: Variant, toolchain: str, sources: Sources) -> str:
    """Formulas and costs are left out: they change how a cubin is launched, but not the cubin."""
    recipe = variant.recipe
    inputs = (
        variant.id,
        variant.kernel,
        variant.plan,
        [(parameter.name, parameter.kind, getattr(parameter, "dtype", None)) for parameter in recipe.parameters],
        (recipe.block, recipe.cluster, recipe.shared_bytes),
        variant.target,
        toolchain,
        sources.digest(variant.kernel.partition(":")[0], *_COMMON_MODULES),
    )
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


class Cache:
    """An entry is a line with a seal, a line of JSON, and the cubin. Racing writers write equal bytes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, key: str) -> Binary | None:
        """None if the entry is missing or damaged."""
        try:
            seal, _, body = self._path(key).read_bytes().partition(b"\n")
        except OSError:
            return None
        if seal != _seal(key, body):
            return None
        resources, _, cubin = body.partition(b"\n")
        return Binary(cubin, json.loads(resources))

    def put(self, key: str, binary: Binary) -> None:
        body = json.dumps(binary.resources).encode() + b"\n" + binary.cubin
        path = self._path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _seal(key, body) + b"\n" + body)

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / key


def _seal(key: str, body: bytes) -> bytes:
    """It covers the key too, so that an entry under the wrong name counts as damaged."""
    return hashlib.sha256(key.encode() + body).hexdigest().encode()

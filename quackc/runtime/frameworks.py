"""What the launcher needs from a tensor's framework, without importing any."""

import sys
from functools import lru_cache
from typing import Any

from quackc.model.dtypes import DTYPES
from quackc.model.errors import QuackcError

_PROTOCOL = "__dlpack_c_exchange_api__"
_LONG_NAMES = {dtype.code: dtype.long_name for dtype in DTYPES.values()}


def framework(kind: type) -> tuple[object, bool]:
    """A type's exchange capsule or None, and whether its tensors are never read-only."""
    return getattr(kind, _PROTOCOL, None), _module_name(kind) == "torch"


def allocate_output(like: Any, sizes: tuple[int, ...], strides: tuple[int, ...], dtype: int) -> Any:
    element = _dtype(like.__class__, dtype)
    # Not through DLPack: torch's record_stream ignores memory that was imported that way.
    return like.new_empty_strided(sizes, strides, dtype=element)


def allocate_workspace(like: Any, size: int) -> Any:
    word = DTYPES["i32"]
    element = _dtype(like.__class__, word.code)
    return like.new_zeros((-(-size // word.bytes),), dtype=element)


def _module_name(kind: type) -> str:
    """The module of the base class that brings the protocol: "torch" for any subclass of torch.Tensor."""
    return next((base.__module__ for base in reversed(kind.__mro__) if _PROTOCOL in vars(base)), "")


@lru_cache(maxsize=64)
def _dtype(kind: type, code: int) -> object:
    dtype = getattr(sys.modules.get(_module_name(kind)), _LONG_NAMES[code], None)
    if dtype is None or not hasattr(kind, "new_empty_strided"):
        raise QuackcError(
            f"quackc cannot allocate {_LONG_NAMES[code]} beside a {kind.__module__}.{kind.__qualname__}. "
            "Pass every output, and a workspace if the variant needs one."
        )
    return dtype

"""QuACK as a peer: `quackc bench BUNDLE --peer scripts/quack_peer.py`, once quack_build.py has made its library."""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

NAME = "QuACK"
LIBRARY = Path(__file__).resolve().parents[1] / "artifacts/quack/libquack.so"


class Configuration(NamedTuple):
    tile: tuple[int, int]
    cluster: tuple[int, int] = (1, 1)
    pingpong: bool = False
    swapped: bool = False  # the weight takes the tile's rows, and the tokens its columns

    @property
    def name(self) -> str:
        sizes = "t{}x{}_c{}x{}".format(*self.tile, *self.cluster)
        return sizes + "_pingpong" * self.pingpong + "_swapped" * self.swapped


_CLUSTERS = (2, 1), (1, 2)
_COOPERATIVE = (128, 224), (128, 256), (256, 128), (256, 160), (256, 192), (256, 208)
_PINGPONG = (128, 128), (128, 160), (128, 192), (128, 208), (192, 128)
# What QuACK's own tuner tries, and then small and swapped tiles, which it would lack at small M.
CONFIGURATIONS = (
    *(Configuration(tile, cluster) for tile, cluster in product(_COOPERATIVE, _CLUSTERS)),
    *(Configuration(tile, cluster, pingpong=True) for tile, cluster in product(_PINGPONG, _CLUSTERS)),
    *(Configuration(tile) for tile in product((64, 128), (32, 64, 96, 128, 192, 256))),
    *(Configuration(tile, swapped=True) for tile in [*product((64, 128, 256), (16, 32, 64)), (64, 128)]),
)


def candidates(op: Any, m: int, n: int, k: int) -> dict[str, Callable[..., None]]:
    if op.id != "gemm_bf16_kkn_none" or n % 8 or k % 8:
        return {}
    _library()  # so that a missing one is one fault, rather than one for each configuration
    return {each.name: partial(_multiply, each) for each in CONFIGURATIONS if _stands_a_chance(each, m, n)}


def _stands_a_chance(configuration: Configuration, m: int, n: int) -> bool:
    rows, columns = configuration.tile
    tokens = columns if configuration.swapped else rows
    mostly_padding = tokens > max(2 * m, 128)
    # Such a tile is bound by shared memory, which only pays where a larger one would leave SMs idle.
    needlessly_small = rows * columns < 128 * 128 and m * n > 16 * 132 * rows * columns and m > 2 * tokens
    return not (mostly_padding or needlessly_small)


@cache
def _library() -> ctypes.CDLL:
    if not LIBRARY.exists():
        raise FileNotFoundError(f"{LIBRARY} is missing. scripts/quack_build.py makes it.")
    return ctypes.CDLL(str(LIBRARY))


def _multiply(configuration: Configuration, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    left, right = (b, a) if configuration.swapped else (a, b)
    processors = torch.cuda.get_device_properties(out.device).multi_processor_count
    status = getattr(_library(), f"run_{configuration.name}")(
        *(ctypes.c_void_p(tensor.data_ptr()) for tensor in (left, right, out)),
        len(left),
        *right.shape,
        ctypes.c_int64(out.stride(0)),
        processors // (configuration.cluster[0] * configuration.cluster[1]),
        ctypes.c_void_p(torch.cuda.current_stream().cuda_stream),
    )
    if status:
        raise RuntimeError(f"its launch gave CUDA error {status}")

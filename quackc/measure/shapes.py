"""The shapes that `quackc bench` times."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from quackc.families.gemm.expression import GATED
from quackc.families.gemm.models import Layer
from quackc.model.errors import BadCall

DENSE_SET = (  # Llama-3-8B
    Layer("qkv", 6144, 4096, ("none",)),
    Layer("o", 4096, 4096, ("none",)),
    Layer("gate_up", 28672, 4096, ("none", "swiglu")),
    Layer("down", 4096, 14336, ("none",)),
)
BANDS = {"decode": (1, 16, 64), "mid": (128, 256, 384, 512, 700, 1024), "large": (1500, 2048, 4096, 8192)}


class Shape(NamedTuple):
    m: int
    n: int  # the weight's, so gate and up together
    k: int
    band: str = "given"
    gated: bool = True  # whether the weight may hold a gate

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


def layer_shapes(layers: Iterable[Layer], bands: Sequence[str]) -> list[Shape]:
    """Layers of one size are timed once, so that they weigh no more than others in a mean."""
    gated: dict[tuple[int, int], bool] = {}
    for layer in layers:
        gated[layer.n, layer.k] = gated.get((layer.n, layer.k)) or any(name in GATED for name in layer.epilogues)
    return [Shape(m, n, k, band, gated[n, k]) for band in bands for n, k in gated for m in BANDS[band]]


def parse_shape(text: str) -> Shape:
    found = re.fullmatch("x".join([r"([1-9][0-9]{0,9})"] * 3), text.lower())
    if not found:
        raise BadCall(f"--shape {text}: a shape is MxNxK in positive numbers, such as 1024x50257x768")
    m, n, k = map(int, found.groups())
    return Shape(m, n, k)

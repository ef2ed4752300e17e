"""The shapes that `quackc bench` times."""

import re
from typing import NamedTuple

from quackc.model.errors import BadCall

# (N, K) of Llama-3-8B's QKV, output, gate and up, and down projections.
LAYERS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
BANDS = {"decode": (1, 16, 64), "mid": (128, 256, 384, 512, 700, 1024), "large": (1500, 2048, 4096, 8192)}


class Shape(NamedTuple):
    m: int
    n: int  # the weight's, so gate and up together
    k: int
    band: str = "given"

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


def band_shapes(band: str) -> list[Shape]:
    return [Shape(m, n, k, band) for n, k in LAYERS for m in BANDS[band]]


def parse_shape(text: str) -> Shape:
    found = re.fullmatch("x".join([r"([1-9][0-9]{0,9})"] * 3), text.lower())
    if not found:
        raise BadCall(f"--shape {text}: a shape is MxNxK in positive numbers, such as 1024x50257x768")
    m, n, k = map(int, found.groups())
    return Shape(m, n, k)

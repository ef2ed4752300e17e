"""A parsed epilogue: what the signature, the device code and the reference are all derived from."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

ACTIVATIONS = ("relu", "relu_sq", "sigmoid", "tanh", "silu", "gelu", "gelu_erf", "softplus")
GATED = ("glu", "reglu", "geglu", "swiglu", "swiglu_oai")
OAI_CONSTANTS = {"alpha": 1.702, "limit": 7.0}

Index = Literal["", "m", "n", "mn"]  # a scalar, a vector along one axis, or a tile


@dataclass(frozen=True)
class Node:
    """One step of an expression.

    | op | arguments |
    |---|---|
    | number, name | none; `value` holds the number, or `acc` or an operand's name |
    | neg, exp, an activation | x |
    | add, sub, mul, div, min, max | x, y |
    | scale | a scalar and a tile; the product is 0 where the scalar is 0, whatever the tile holds |
    | clamp | x, least, most |
    | pair | gate, up; the result is paired |
    | a gated function | a paired value, then any constants |
    | d + an activation | the pre-activation, the incoming gradient |
    | d + a gated function | a paired value, the incoming gradient, then any constants; the result is paired |
    """

    op: str
    arguments: tuple["Node", ...] = ()
    value: float | str | None = None

    def steps(self) -> Iterator["Node"]:
        yield self
        for argument in self.arguments:
            yield from argument.steps()


@dataclass(frozen=True)
class Operand:
    name: str
    index: Index
    paired: bool  # it has a gate and an up value for each column


@dataclass(frozen=True)
class Output:
    name: str
    value: Node
    dtype: str | None  # None leaves it to the op's out_dtype
    paired: bool


@dataclass(frozen=True)
class Epilogue:
    outputs: tuple[Output, ...]  # `out` comes first
    operands: tuple[Operand, ...]
    paired_acc: bool

    @property
    def gated(self) -> bool:
        return self.paired_acc or any(part.paired for part in self.outputs) or any(o.paired for o in self.operands)

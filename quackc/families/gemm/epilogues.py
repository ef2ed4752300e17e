"""The built-in epilogues, which are named expressions like a user's own."""

from collections.abc import Mapping
from functools import lru_cache

from quackc.families.gemm.expression import ACTIVATIONS, GATED, Epilogue
from quackc.families.gemm.parser import NAME, parse
from quackc.model.errors import BadDefinition
from quackc.model.family import Definition

_FUNCTIONS = ACTIVATIONS + GATED
BUILT_IN: dict[str, Definition] = {
    "none": "acc",
    "bias": "acc + bias[n]",
    "linear_combination": "alpha * acc + beta * c[m, n]",
    **{name: f"{name}(acc)" for name in _FUNCTIONS},
    **{f"bias_{name}": f"{name}(acc + bias[n])" for name in _FUNCTIONS},
    **{f"d{name}": {"out": f"d{name}(preact[m, n], acc)", "postact": f"{name}(preact[m, n])"} for name in _FUNCTIONS},
}
# A call need not name these: its operands tell them apart.
IMPLICIT = ("none", "bias", "linear_combination")
SCALAR_DEFAULTS = {"linear_combination": {"alpha": 1.0, "beta": 1.0}}

Expressions = tuple[tuple[str, str], ...]


def expressions(definition: Definition) -> Expressions:
    """Each output's name and text, with the spacing evened out."""
    outputs: Mapping[str, str] = {"out": definition} if isinstance(definition, str) else definition
    return tuple((name, " ".join(text.split())) for name, text in outputs.items())


@lru_cache(maxsize=1024)
def parsed(outputs: Expressions) -> Epilogue:
    return parse(outputs)


def define(name: str, definition: Definition) -> None:
    if not NAME.fullmatch(name):
        raise BadDefinition("an epilogue's name has up to 40 lower-case letters, digits and underscores")
    if name in BUILT_IN:
        raise BadDefinition(f"{name} is a built-in epilogue. Use it as it is, or give yours another name.")
    parsed(expressions(definition))

"""The schedules that an op gets where its spec leaves options out."""

from collections.abc import Sequence

from quackc.families.gemm.problem import Problem
from quackc.model.family import Options, OptionValue

_Choice = dict[str, OptionValue]

DEFAULTS: tuple[_Choice, ...] = (
    {"tile": (128, 256), "cluster": (2, 1), "schedule": "cooperative"},
    {"tile": (128, 192), "cluster": (2, 1), "schedule": "pingpong"},
    {"tile": (128, 128), "cluster": (1, 1), "schedule": "cooperative"},
    {"tile": (64, 64), "cluster": (1, 1), "schedule": "cooperative"},
)
GENERAL: _Choice = {"tile": (128, 128), "cluster": (1, 1), "schedule": "general", "persistence": "none"}
SWAPPED: _Choice = {"tile": (64, 128), "cluster": (1, 1), "schedule": "cooperative"}
USUAL: _Choice = {"tile_k": 64, "persistence": "static", "swap_ab": False}


def complete(problem: Problem, given: Options) -> Sequence[Options]:
    if given.get("schedule") == "general":
        choices: Sequence[_Choice] = (GENERAL,)
    elif "tile" in given:
        choices = ({"cluster": (1, 1), "schedule": "cooperative"},)
    elif given.get("swap_ab"):
        choices = (SWAPPED,)
    else:
        choices = DEFAULTS
    return [{**USUAL, **choice, **given} for choice in choices]

"""A family small enough for a test to work out by brute force what a spec should give."""

from quackc.model.errors import BadDefinition, Illegal
from quackc.model.family import Choice, Flag, Integer, Option, Shape, Variant, spelled
from quackc.model.recipe import Recipe
from quackc.model.signature import Op

DEFAULT_OP = {"finish": "none", "wide": False}
DEFAULT_TILES = ((8, 8), (16, 8))


def op_is_legal(options):
    return not (options["wide"] and options["metal"] == "tin")


def schedule_is_legal(options):
    return options["tile"][0] % 8 == 0 and not (options["wide"] and options["depth"] > 2)


def variant_id(options):
    return "_".join(spelled(options[name]) for name in ("metal", "finish", "wide", "tile", "depth"))


class Toy:
    name = "toy"
    reference = ""
    options = (
        Option("metal", Choice(("iron", "tin", "zinc"), {"fe": "iron"}), "op", "", required=True),
        Option("finish", Choice(("none", "n", "off"), section="finishes"), "op", ""),
        Option("wide", Flag(), "op", ""),
        Option("tile", Shape(512), "schedule", ""),
        Option("depth", Integer(1, 1000), "schedule", ""),
    )

    def __init__(self):
        self.planned = 0

    def define(self, name, definition):
        for key, text in definition.items() if isinstance(definition, dict) else [(None, definition)]:
            if "rust" in text:
                raise BadDefinition("rust is not a finish", key)

    def op(self, given, definitions):
        options = {**DEFAULT_OP, **given}
        if not op_is_legal(options):
            raise Illegal("tin cannot be wide", "wide", "metal")
        name = "_".join(spelled(options[name]) for name in ("metal", "finish", "wide"))
        return Op(name, "toy", options | {"definition": definitions.get(options["finish"])}, (), ())

    def schedules(self, op, given, target):
        return [{"tile": tile, "depth": 1, **given} for tile in DEFAULT_TILES[: 1 if "tile" in given else None]]

    def fallbacks(self, op, target):
        return [{"tile": (512, 512), "depth": 1}]

    def variant(self, op, schedule, target):
        self.planned += 1
        options = {**op.options, **schedule}
        if schedule["tile"][0] % 8:
            raise Illegal("M must be a multiple of 8. Try 8x8.", "tile")
        if not schedule_is_legal(options):
            raise Illegal("a wide op is at most 2 deep", "depth", "wide")
        recipe = Recipe((), ("1", "1", "1"), 32, 1, 0, False)
        return Variant(variant_id(options), op, target, dict(schedule), recipe, "1", "toy:kernel", None)

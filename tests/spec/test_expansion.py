import itertools
import json
import random

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from toy_family import DEFAULT_OP, DEFAULT_TILES, op_is_legal, schedule_is_legal, variant_id

from quackc.spec import SpecError

POOLS = {
    "metal": ["iron", "tin", "zinc"],
    "finish": ["none", "n", "off"],
    "wide": [False, True],
    "tile": [(8, 8), (16, 8), (16, 16), (12, 8)],
    "depth": [1, 2, 3],
}
LISTS = {name: st.lists(st.sampled_from(pool), min_size=1, unique=True) for name, pool in POOLS.items()}
RULES = st.lists(st.sampled_from(list(POOLS)), min_size=1, max_size=3, unique=True).flatmap(
    lambda names: st.fixed_dictionaries({name: LISTS[name].map(lambda values: values[:2]) for name in names})
)
ENTRIES = st.fixed_dictionaries(
    {"family": st.just("toy"), "metal": LISTS["metal"]},
    optional={name: LISTS[name] for name in POOLS if name != "metal"}
    | {"exclude": st.lists(RULES, max_size=2), "fallback": st.booleans()},
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def document(entries):
    return json.dumps({"arch": "sm_90a", "kernels": entries}, indent=1)


def brute_force(entry):
    """Every combination that the entry does not exclude, as legal ones and illegal ones."""
    axes = {name: [value] for name, value in DEFAULT_OP.items()} | {"tile": DEFAULT_TILES, "depth": [1]}
    axes |= {name: entry[name] for name in POOLS if name in entry}
    legal, illegal = [], []
    for values in itertools.product(*axes.values()):
        options = dict(zip(axes, values, strict=True))
        if not any(all(options[name] in rule[name] for name in rule) for rule in entry.get("exclude", [])):
            (legal if op_is_legal(options) and schedule_is_legal(options) else illegal).append(options)
    return legal, illegal


def op_of(options):
    return options["metal"], options["finish"], options["wide"]


def outcome(specs, entries):
    try:
        return specs.ids(document(entries))
    except SpecError:
        return None


@seeded
@given(st.lists(ENTRIES, min_size=1, max_size=3))
def test_variants_are_the_legal_combinations_that_are_not_excluded(specs, entries):
    expected, served, wanted, dead = set(), set(), set(), False
    for entry in entries:
        # An entry without a legal op has no defaults, so rules that name them cannot match.
        assume((entry["metal"], entry.get("wide")) != (["tin"], [True]) or not entry.get("exclude"))
        legal, illegal = brute_force(entry)
        expected |= {variant_id(options) for options in legal}
        if entry.get("fallback", True):
            expected |= {variant_id(options | {"tile": (512, 512), "depth": 1}) for options in legal}
        served |= set(map(op_of, legal))
        wanted |= {op_of(options) for options in illegal if op_is_legal(options)}
        for name in POOLS.keys() & entry.keys():
            dead |= not {options[name] for options in illegal} <= {options[name] for options in legal}
    sound = expected and not dead and wanted <= served
    assert outcome(specs, entries) == (sorted(expected) if sound else None)


@seeded
@given(st.lists(ENTRIES, min_size=1, max_size=3), st.integers())
def test_order_and_repetition_do_not_matter(specs, entries, seed):
    def shuffled(items):
        return random.Random(seed).sample(list(items), len(items))

    rewritten = [
        {key: shuffled(value * 2) if isinstance(value, list) else value for key, value in shuffled(entry.items())}
        for entry in shuffled(entries * 2)
    ]
    assert outcome(specs, rewritten) == outcome(specs, entries)


def test_an_illegal_combination_is_skipped_with_its_reason(specs):
    expansion = specs.load(specs.entry("metal: [iron, tin]", "wide: [true, false]", "tile: 8x8", "depth: [2, 3]"))
    assert [(skip.line, skip.options["metal"], skip.reason) for skip in expansion.skips] == [
        (3, "iron", "a wide op is at most 2 deep."),
        (3, "tin", "tin cannot be wide."),
        (3, "tin", "tin cannot be wide."),
    ]


@pytest.mark.parametrize("tin", ["{metal: tin, wide: true}", "{metal: tin, wide: true, finish: none, tile: 8x8}"])
def test_an_excluded_combination_is_not_reported(specs, tin):
    lines = "metal: [iron, tin]", "wide: [true, false]", "depth: [2, 3]", "tile: 8x8"
    assert specs.load(specs.entry(*lines, f"exclude: [{tin}, {{wide: true, depth: 3}}]")).skips == []


def test_an_illegal_op_can_be_excluded_by_its_default_schedules(specs):
    spec = specs.entry("metal: [iron, tin]", "wide: true", "exclude: {metal: tin, tile: [8x8, 16x8], depth: 1}")
    assert specs.load(spec).skips == []


def test_exclude_matches_defaults_but_spares_the_fallback(specs):
    spec = specs.entry("metal: iron", "exclude: {tile: [16x8, 512x512], finish: none, arch: sm90}")
    assert specs.ids(spec) == ["iron_none_false_512x512_1", "iron_none_false_8x8_1"]


def test_an_op_wholly_excluded_has_no_fallback_either(specs):
    spec = specs.entry("metal: [iron, tin]", "exclude: [{metal: tin, tile: [8x8, 16x8]}]")
    assert {variant.op.id for variant in specs.load(spec).variants} == {"iron_none_false"}


def test_an_illegal_fallback_is_a_skip(specs, monkeypatch):
    monkeypatch.setattr(specs.toy, "fallbacks", lambda op, target: [{"tile": (12, 8), "depth": 1}])
    expansion = specs.load(specs.entry("metal: iron", "tile: 8x8"))
    assert [variant.id for variant in expansion.variants] == ["iron_none_false_8x8_1"]
    assert expansion.skips[0].reason.startswith("the fallback cannot be built: M must be")


def test_a_value_legal_nowhere_is_blamed_on_its_own_line_and_alone(specs):
    assert specs.errors(specs.entry("metal: iron", "depth: 2", "tile:", "  - 12x8")) == [
        "7: tile 12x8: M must be a multiple of 8. Try 8x8."
    ]


def test_a_value_legal_nowhere_is_found_when_the_family_blames_another_first(specs):
    spec = specs.entry("metal: [iron, tin]", "wide: [true, false]", "exclude: {metal: tin, wide: false}")
    assert specs.errors(spec) == ["4: metal tin: tin cannot be wide."]


def test_an_op_without_a_legal_schedule_is_an_error_unless_another_entry_serves_it(specs):
    lines = (
        "metal: [iron, zinc]",
        "wide: [true, false]",
        "depth: [1, 3]",
        "exclude: {metal: zinc, wide: true, depth: 1}",
    )
    (error,) = specs.errors(specs.entry(*lines))
    assert error.startswith("6: zinc_none_true on sm_90a is left without a variant: a wide op is at most 2 deep.")
    assert "zinc_none_true_8x8_1" in specs.ids(specs.entry(*lines) + "  - {family: toy, metal: zinc, wide: true}")


def test_excluding_everything_is_an_error(specs):
    (error,) = specs.errors(specs.entry("metal: iron", "exclude: {metal: iron}"))
    assert error.startswith("3: exclude leaves no variant")


def test_definitions_reach_the_family(specs):
    spec = "finishes: {Matt: sand it, two: {top: wax, side: oil}}\n" + specs.entry("metal: iron", "finish: [matt, two]")
    definitions = {variant.op.id: variant.op.options["definition"] for variant in specs.load(spec).variants}
    assert definitions == {"iron_Matt_false": "sand it", "iron_two_false": {"top": "wax", "side": "oil"}}


def test_the_name_defaults_to_the_stem(specs):
    assert specs.load(specs.entry("metal: iron")).name == "spec"
    assert specs.load("name: 1.10\n" + specs.entry("metal: iron")).name == "1.10"

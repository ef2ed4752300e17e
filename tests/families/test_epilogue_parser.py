import ast
import keyword
import random
import re
from dataclasses import asdict

import pytest

from quackc.families import FAMILIES
from quackc.families.gemm import parser
from quackc.families.gemm.epilogues import BUILT_IN, expressions
from quackc.families.gemm.expression import ACTIVATIONS, GATED, Node
from quackc.model.errors import BadDefinition, Illegal
from quackc.model.targets import TARGETS
from quackc.runtime import validate
from tests.runtime.fakes import bundles

GEMM, TARGET = FAMILIES["gemm"], TARGETS["sm_90a"]


def parse(definition):
    return parser.parse(expressions(definition))


def name(value):
    return Node("name", value=value)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("acc +", "is not an expression"),
        ("acc; acc", "is not an expression"),
        ("acc # + 1", "cannot hold a comment"),
        ("acc ** 2", "column 1 (Pow) is outside the grammar"),
        ("1 + acc.real", "column 5 (Attribute)"),
        ("acc if s else 0", "(IfExp)"),
        ("acc > 0", "(Compare)"),
        ("acc + True", "(Constant)"),
        ("acc + 1j", "(Constant)"),
        ("acc + 'text'", "(Constant)"),
        ("relu(*acc)", "(Starred)"),
        ("(lambda: acc)()", "(Call)"),
        ("__import__('os')", "unknown function __import__"),
        ("gleu(acc)", "unknown function gleu. Did you mean g"),
        ("GELU(acc)", "Did you mean gelu?"),
        ("clamp(acc, 0)", "clamp takes 3 arguments, not 2"),
        ("swiglu()", "swiglu takes 1 or 2 arguments, not 0"),
        ("relu(acc, alpha=1)", "relu takes no keywords"),
        ("swiglu_oai(acc, beta=1)", "the keywords alpha and limit"),
        ("swiglu_oai(acc, alpha=1, alpha=2)", "once each"),
        ("swiglu_oai(acc, **s)", "the keywords alpha and limit"),
        ("acc[m, n]", "acc takes no index"),
        ("acc + v[k]", "Write v[m], v[n] or v[m, n]."),
        ("acc + v[n, m]", "wrong index"),
        ("acc + v[0]", "wrong index"),
        ("acc + v[m] + v[n]", "v is indexed in two different ways"),
        ("acc + Bias[n]", "'Bias' cannot name an operand"),
        ("acc + gelu", "gelu is a function"),
        ("acc + stream", "stream already has a meaning in a call"),
        ("acc * 1e39", "too large for f32"),
        ("f32(acc) + 1", "must enclose the whole expression"),
        ("bias[n]", "no output uses acc"),
        ("swiglu(acc) + acc", "widths do not agree"),
        ("swiglu(swiglu(acc))", "widths do not agree"),
        ("swiglu(acc + v[n]) + v[n]", "widths do not agree"),
        ("dswiglu(acc, acc)", "widths do not agree"),
        ("dswiglu(c[m, n], acc) + acc", "widths do not agree"),
    ],
)
def test_a_faulty_expression_is_a_located_error(epilogue_error, text, phrase):
    error = epilogue_error(text)
    assert error.startswith("3: ")
    assert phrase in error


@pytest.mark.parametrize(
    ("outputs", "line", "phrase"),
    [
        ({"first": "acc"}, 3, "must be named out, but they are: first"),
        ({"out": "acc", "saved": "acc +"}, 5, "is not an expression"),
        ({"saved": "nope(acc)", "out": "acc"}, 4, "unknown function nope"),
        ({"out": "acc", "seed": "acc"}, 5, "cannot name an output"),
        ({"out": "acc + v[n]", "v": "acc"}, 5, "both an output and an operand"),
        ({"out": "swiglu(acc)", "saved": "acc + swiglu(acc)"}, 5, "widths do not agree"),
    ],
)
def test_an_error_is_on_the_line_of_its_output(epilogue_error, outputs, line, phrase):
    error = epilogue_error(outputs)
    assert error.startswith(f"{line}: ")
    assert phrase in error


@pytest.mark.parametrize(("title", "phrase"), [("bias", "built in"), ("2fast", "name has up to 40")])
def test_a_name_that_an_epilogue_cannot_have(epilogue_error, title, phrase):
    assert re.match(f"3: .*{phrase}", epilogue_error("acc", title))


@pytest.mark.parametrize(
    ("limit", "of_size"),
    [
        (parser.MOST_CHARACTERS, lambda size: "acc + 0.".ljust(size, "0")),
        (parser.MOST_DEPTH, lambda size: "relu(" * (size - 1) + "acc" + ")" * (size - 1)),
        (parser.MOST_DEPTH, lambda size: " + ".join(["acc"] * size)),
        (parser.MOST_OPERANDS, lambda size: "acc" + "".join(f" + s{place}" for place in range(size))),
        (parser.MOST_OUTPUTS, lambda size: {"out": "acc"} | {f"o{place}": "acc" for place in range(size - 1)}),
    ],
)
def test_a_limit_is_exact_and_its_error_states_it(epilogue_error, limit, of_size):
    assert parse(of_size(limit)).outputs
    assert re.match(f"3: .*limit (is|of) {limit}", epilogue_error(of_size(limit + 1)))


@pytest.mark.parametrize("opening", ["(", "-", "[", "relu(", "1+", "v[", "not ", "lambda:"])
def test_hostile_nesting_is_refused_and_when_long_is_never_parsed(epilogue_error, monkeypatch, opening):
    closing = {"(": ")", "[": "]"}.get(opening[-1], "")
    depth = (parser.MOST_CHARACTERS - 3) // len(opening + closing)
    assert epilogue_error(opening * depth + "acc" + closing * depth).startswith("3: ")
    with monkeypatch.context() as patch, pytest.raises(BadDefinition, match="characters: the limit"):
        patch.setattr(ast, "parse", None)
        parse(opening * 100_000 + "acc" + closing * 100_000)


@pytest.mark.parametrize(
    ("definition", "paired"),
    [
        ("acc + v[n]", ""),
        ("swiglu(acc + before[n]) * after[n] * row[m] * s", "acc before"),
        ("swiglu(acc, up[m, n])", ""),
        ("swiglu(c[m, n]) + acc", "c"),
        ({"out": "geglu(acc)", "saved": "acc * v[n]"}, "acc saved v"),
        ({"out": "acc + v[n]", "late": "glu(c[m, n] * v[n])"}, "acc out v c"),
        (BUILT_IN["dswiglu"], "out preact"),
        (BUILT_IN["dgelu"], ""),
    ],
)
def test_which_values_hold_gate_and_up(definition, paired):
    epilogue = parse(definition)
    found = {part.name for part in epilogue.outputs + epilogue.operands if part.paired}
    assert found | ({"acc"} if epilogue.paired_acc else set()) == set(paired.split())


def test_precedence_is_pythons():
    negated = Node("neg", (name("acc"),))
    assert parse("s - -acc / t").outputs[0].value == Node("sub", (name("s"), Node("div", (negated, name("t")))))


@pytest.mark.parametrize(
    ("term", "ignores"),
    [
        ("s * c[m, n]", True),
        ("c[m, n] * s", True),
        ("0 * c[m, n]", False),
        ("s * 2 * c[m, n]", False),
        ("s * v[n]", False),
    ],
)
def test_only_a_scalar_times_a_tile_can_ignore_the_tile(term, ignores):
    assert (parse(f"acc + {term}").outputs[0].value.arguments[1].op == "scale") == ignores


def test_out_comes_first_and_a_cast_sets_one_dtype():
    outputs = parse({"saved": "f32(acc)", "out": "relu(acc)"}).outputs
    assert [(output.name, output.dtype) for output in outputs] == [("out", None), ("saved", "f32")]


def test_no_operand_or_output_name_can_be_mistaken_for_a_word_of_the_recipe():
    options = {"dtype": "bf16", "epilogue": "own", "varlen": "m", "gather": True, "rounding": "stochastic"}

    def manifest(definition):
        op = GEMM.op(options, {"own": definition})
        variant = GEMM.variant(op, GEMM.schedules(op, {"tile": (64, 64), "persistence": "dynamic"}, TARGET)[0], TARGET)
        return bundles.manifest([op], [bundles.variant("v", op.id, variant.cost, **vars(variant.recipe))]), variant

    _, sample = manifest({"out": "swiglu(acc)", "saved": "acc + c[m, n]"})
    words = set(re.findall("[a-z][a-z0-9_]*", f"{asdict(sample.recipe)} {asdict(sample.op)} {sample.cost}"))
    accepted = 0
    for word in sorted(words - {*keyword.kwlist} | {"twice_n"}):
        for definition in f"swiglu(acc) * {word}", f"swiglu(acc) * {word}[m]", {"out": "swiglu(acc)", word: "acc"}:
            try:
                content, variant = manifest(definition)
            except (BadDefinition, Illegal):
                continue
            validate(content)
            names = [parameter.name for parameter in variant.recipe.parameters]
            assert len(set(names)) == len(names), definition
            accepted += 1
    assert accepted


def valid_expression(rng, depth, paired, gated):
    """Each width has operands of its own. In a gated expression acc is paired, and otherwise single."""
    if depth == 0:
        own = ["wide[n]", "wide_tile[m, n]"] if paired else ["thin[n]", "thin_tile[m, n]"]
        return rng.choice([*own, "s", "row[m]", "2", "0.5e1", *["acc"] * (paired == gated)])

    def part(paired=paired):
        return valid_expression(rng, rng.randrange(depth), paired, gated)

    forms = [
        lambda: f"({part()} {rng.choice('+-*/')} {part()})",
        lambda: f"{rng.choice('+-')}{part()}",
        lambda: f"{rng.choice([*ACTIVATIONS, 'exp'])}({part()})",
        lambda: f"{rng.choice(['min', 'max', *(f'd{each}' for each in ACTIVATIONS)])}({part()}, {part()})",
        lambda: f"clamp({part()}, {part()}, {part()})",
    ]
    if paired:
        forms.append(lambda: f"d{rng.choice(GATED)}({part()}, {part(False)})")
    else:
        forms.append(lambda: f"{rng.choice(GATED)}({part(True)})")
        forms.append(lambda: f"swiglu_oai({part()}, {part()}, limit={part()})")
    return rng.choice(forms)()


def test_random_valid_expressions_parse_with_the_widths_that_they_were_made_with():
    rng = random.Random(0)
    for _ in range(500):
        gated = rng.random() < 0.5
        text = f"{'swiglu(acc)' if gated else 'acc'} + {valid_expression(rng, 4, False, gated)}"
        epilogue = parse(text)
        assert (epilogue.paired_acc, epilogue.outputs[0].paired) == (gated, False), text
        named = set(re.findall(r"\b(?:wide\w*|thin\w*|s|row)\b", text))
        assert {each.name: each.paired for each in epilogue.operands} == {n: n.startswith("wide") for n in named}, text


def test_random_junk_parses_or_is_a_bad_definition():
    rng, refused = random.Random(0), 0
    junk = [*"()[]{},.:=*@~\\'\"\0\n\t$é\ud800", "acc", "lambda", "1e999", "0x", "f32", "await ", "f'{", "swiglu", "m"]
    for _ in range(5000):
        words = re.findall(r"\w+|\W", f"acc + {valid_expression(rng, 3, False, rng.random() < 0.5)}")
        for _ in range(rng.randint(1, 4)):
            place = rng.randrange(len(words))
            words[place : place + rng.randrange(2)] = [rng.choice(rng.choice([junk, words]))]
        try:
            assert parse("".join(words)).outputs
        except BadDefinition as error:
            assert str(error)
            refused += 1
    assert 2500 < refused < 5000

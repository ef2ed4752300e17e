"""Formulas, as the launcher computes them, against Python."""

import ast
import operator
import random
from dataclasses import replace

import pytest

from quackc.model.recipe import Value
from quackc.model.signature import Scalar
from quackc.model.signature import Tensor as Operand
from quackc.runtime import validate
from tests.runtime.fakes.bundles import OUT, X, manifest, op, variant
from tests.runtime.fakes.tensors import Tensor, float32

EDGES = [0, 1, 2, 3, 7, 128, 2**31, 2**32 - 1, 2**32, 2**63 - 1]
OPERATIONS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: lambda a, b: a // b if b else 0,
    ast.Mod: lambda a, b: a % b if b else 0,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    "min": min,
    "max": max,
    "ceil_div": lambda a, b: -(-a // b) if b else 0,
    "select": lambda condition, a, b: a if condition else b,
}


def evaluate(node, names):
    values = [evaluate(child, names) for child in getattr(node, "args", getattr(node, "values", []))]
    match node:
        case ast.Constant(result):
            pass
        case ast.Name(name):
            result = names[name]
        case ast.UnaryOp(_, operand):
            result = -evaluate(operand, names)
        case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]):
            result = OPERATIONS[type(kind)](evaluate(left, names), evaluate(right, names))
        case ast.BoolOp(kind):
            result = next((value for value in values if bool(value) == isinstance(kind, ast.Or)), values[-1])
        case ast.Call(ast.Name(function)):
            result = OPERATIONS[function](*values)
    return (result + 2**63) % 2**64 - 2**63


def random_formula(rng, depth):
    """Brackets are left to chance, so precedence is tested too."""
    if depth == 0:
        return rng.choice(["p", "q", "m", "sm_count", str(rng.choice(EDGES))])
    a, b, c = (random_formula(rng, rng.randrange(depth)) for _ in range(3))
    binary = f"{a} {rng.choice(['+', '-', '*', '//', '%', 'and', 'or'])} {b}"
    comparison = f"(({a}){rng.choice(['==', '!=', '<', '<=', '>', '>='])}({b}) + 1)"
    call = f"{rng.choice(['min', 'max', 'ceil_div'])}({a}, {b})"
    return rng.choice([binary, binary, binary, f"({binary})", comparison, call, f"select({a},{b},{c})", f"-{a}"])


def probe(toy, formulas, the_op):
    return toy([the_op], [variant(parameters=[Value(str(i), "i64", text) for i, text in enumerate(formulas)])])


@pytest.mark.parametrize("seed", range(10))
def test_random_formulas_agree_with_python(toy, seed):
    rng = random.Random(seed)
    formulas = ["p // q", "p % q", "ceil_div(p, q)", "p < q or q <= m and m != p"]
    formulas += [random_formula(rng, 6) for _ in range(100)]
    trees = [ast.parse(text, mode="eval").body for text in formulas]
    lib = probe(toy, formulas, op(scalars=(Scalar("p", "i64"), Scalar("q", "i64"))))
    numbers = [*EDGES, *(-edge for edge in EDGES), -(2**63)]
    for p, q in [(-(2**63), -1), *(rng.choices(numbers, k=2) for _ in range(30))]:
        lib.run(Tensor(5, 8), p=p, q=q)
        names = {"p": p, "q": q, "m": 5, "sm_count": 132}
        assert list(lib.passed().values()) == [evaluate(tree, names) for tree in trees]


def test_facts_about_a_tensor(toy):
    extra = Operand("extra", ("bf16", "f32"), ("l", "m", "n"), "n", optional=True, broadcast=True)
    facts = [*(f"stride(extra, {axis})" for axis in "lmn"), "alignment(extra)", "dtype(extra)", "address(extra) % 256"]
    lib = probe(toy, facts, op(tensors=(X, OUT, extra)))
    for rows, columns, tensor, expected in [
        (3, 8, None, [0, 0, 0, 16, 0, 0]),
        (3, 8, Tensor(2, 3, 8), [24, 8, 1, 16, 0x410, 0]),
        (3, 8, Tensor(3, 8, dtype=float32), [0, 8, 1, 16, 0x220, 0]),
        (3, 8, Tensor(3, 10)[:, :8], [0, 10, 1, 4, 0x410, 0]),
        (3, 8, Tensor(3, 16)[:, 4:12], [0, 16, 1, 8, 0x410, 8]),
        (1, 1, Tensor(1, 1, 1, strides=(3, 5, 7)), [0, 0, 1, 16, 0x410, 0]),
        (3, 8, Tensor(0, 3, 8, strides=(1, 9, 2), address=2), [0, 9, 1, 16, 0x410, 2]),
    ]:
        lib.run(Tensor(rows, columns), extra=tensor)
        assert list(lib.passed().values()) == expected


def test_tensors_and_f32_scalars_have_their_own_namespaces(toy):
    the_op = op(tensors=(X, OUT, replace(X, name="n")), scalars=(Scalar("m", "f32", 2.5),))
    parameters = [Value("axes", "i32", "m * n"), Value("scalar", "f32", "m"), Value("tensor", "i32", "stride(n, m)")]
    lib = toy([the_op], [variant(parameters=parameters)])
    lib.run(Tensor(3, 8), n=Tensor(3, 16)[:, :8])
    assert lib.passed() == {"axes": 24, "scalar": 2.5, "tensor": 16}


def test_long_formulas_and_many_parameters(toy):
    lib = probe(toy, ["+".join(["m"] * 1000), "(" * 100 + "m" + ")" * 100, *map(str, range(200))], op())
    lib.run(Tensor(3, 8))
    assert list(lib.passed().values()) == [3000, 3, *range(200)]


@pytest.mark.parametrize(
    ("formula", "phrase"),
    [
        ("", "unexpected end"),
        ("m +", "unexpected end"),
        ("(m", "unexpected end"),
        ("m)", "unexpected ')'"),
        ("m / 2", "unexpected '/'"),
        ("m n", "unexpected 'n'"),
        ("1.5", "unexpected '.'"),
        ("min(m)", "unexpected ')'"),
        ("m + é", "unexpected"),
        ("0x10", "bad number '0x10'"),
        (str(2**63), "bad number"),
        ("1 < m < 3", "chained comparison"),
        ("x", "unknown name 'x'"),
        ("abs(m)", "unknown function 'abs'"),
        ("address(m)", "unknown tensor 'm'"),
        ("stride(x, k)", "no axis 'k'"),
        pytest.param("-" * 100_000 + "m", "nested too deeply", id="deep"),
        pytest.param("+".join(["m"] * 100_000), "too many operations", id="long"),
    ],
)
def test_a_formula_outside_the_grammar(refused, formula, phrase):
    with refused("variant kernel", phrase):
        validate(manifest([op()], [variant(cost=formula)]))

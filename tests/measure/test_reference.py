"""The reference's bounds: wide enough for any sound f32 code, and no wider."""

import random
from itertools import pairwise

import pytest

pytest.importorskip("torch")

import standin
import torch

from quackc.families.gemm.expression import ACTIVATIONS
from quackc.families.gemm.reference import cases
from quackc.families.gemm.reference.functions import CURVES
from quackc.families.gemm.reference.intervals import Interval
from quackc.measure.memory import place

LEAVES = ["acc", "acc", "row[n]", "column[m]", "c[m, n]", "alpha", "0.1", "0", "3", "1e-30", "1e30"]
FORMS = [
    *("({} + {})", "({} - {})", "({} * {})", "({} / {})", "-{}", "exp({})", "exp({} * 30)"),
    *("min({}, {})", "max({}, {})", "clamp({}, {}, {})"),
    *(f"{name}({{}})" for name in ACTIVATIONS),
    *(f"d{name}({{}}, {{}})" for name in ACTIVATIONS),
]


def random_expression(chance, depth):
    if depth == 0:
        return chance.choice(LEAVES)
    return chance.choice(FORMS).format(*(random_expression(chance, depth - 1) for _ in range(3)))


def first_case(**options):
    return next(cases(standin.make_op(**options), torch.device("cpu"), 1, quick=False)).expected["out"]


def interval(low, high):
    return Interval(*(torch.tensor([[bound]], dtype=torch.float64) for bound in (low, high)))


@pytest.mark.parametrize("seed", range(20))
def test_sound_code_passes_whatever_the_expression(seed):
    chance = random.Random(seed)
    expression = f"{random_expression(chance, 3)} * acc"
    op = standin.make_op(expression, out_dtype=chance.choice(["f32", "f32", "f16", "bf16"]))
    assert list(standin.failures(op, quick=True)) == [], expression


@pytest.mark.parametrize("epilogue", ["none", "bias_relu", "linear_combination", "reglu", "drelu_sq"])
def test_an_epilogue_that_f32_computes_exactly_is_compared_exactly(epilogue):
    expected = first_case(epilogue=epilogue, out_dtype="f32")
    assert torch.equal(expected.low, expected.high)


@pytest.mark.parametrize("epilogue", ["bias_gelu", "swiglu", "swiglu_oai", "softplus", "dgelu", "dswiglu"])
def test_other_bounds_are_far_tighter_than_a_16_bit_rounding(epilogue):
    expected = first_case(epilogue=epilogue, out_dtype="f32")
    assert (expected.high - expected.low).mean() < 2**-13 * expected.low.abs().mean()


def test_f16_overflow_must_give_infinity():
    expected = first_case(expression="exp(acc + 8)", dtype="f16")
    assert (expected.low == torch.inf).any()


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_wide_interval_holds_the_extremes_inside_it(name):
    for low, high in pairwise([-9, -1.9, -0.3, 0.4, 1.9, 9]):
        x = torch.linspace(low, high, 5001, dtype=torch.float64, requires_grad=True)
        values = CURVES[name].function(x)
        (slopes,) = torch.autograd.grad(values.sum(), x)
        for bounds, inside in (CURVES[name].value, values), (CURVES[name].slope, slopes):
            found = bounds(interval(low, high))
            assert found.low <= inside.min() <= inside.max() <= found.high


def test_dividing_by_what_may_be_zero_may_give_anything():
    quotient = interval(1, 1) / interval(-1e-9, 1e-9)
    assert (quotient.low, quotient.high) == (-torch.inf, torch.inf)


@pytest.mark.parametrize(
    ("layout", "strides", "offset"),
    [
        ("packed", (50, 10, 1), 0),
        ("padded", (128, 24, 1), 0),
        ("sliced", (1856, 312, 1), 8),
        ("shifted", (128, 24, 1), 1),
        ("odd", (57, 11, 1), 0),
    ],
)
def test_layouts(layout, strides, offset):
    placement = place(torch.empty(2, 5, 10, dtype=torch.bfloat16), 2, layout, margin_bytes=0)
    assert (placement.strides, placement.offset) == (strides, offset)

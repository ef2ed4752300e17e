"""Seeded properties of the choice of op and variant, and of the overlap check, against plain models of them."""

import itertools
import random
from dataclasses import replace

import pytest

from quackc import QuackcError
from quackc.model.signature import Rule, Selector
from quackc.model.signature import Tensor as Operand
from tests.runtime.fakes.bundles import OUT, X, op, variant
from tests.runtime.fakes.tensors import Tensor, bfloat16, float16

RULES = ["1", "m % 2 == 0", "n > 8", "m < 500", "m != n"]
RUNS_ON = {"sm_90a": [90], "sm_80": [80, 86], "sm_86": [86]}
GPUS = [(90, 132), (90, 78), (80, 108), (86, 84)]


def random_op(rng, index):
    x = replace(X, dtypes=rng.choice([("bf16",), ("f16",), ("bf16", "f16")]), contiguous=rng.choice(["m", "n", None]))
    extras = [Operand("bias", ("bf16",), ("n",), optional=rng.random() < 0.5)] * rng.randrange(2)
    mode = Selector(
        "mode", rng.choice(["a", "b", True]), rng.random() < 0.5, rng.choice([None, *["bias"] * len(extras)])
    )
    fields = {"selectors": (mode,) * rng.randrange(2), "rules": (Rule(rng.choice(RULES), "no"),)}
    return op(f"op{index}", (x, OUT, *extras), preference=rng.randrange(3), **fields)


def random_variant(rng, owner, index):
    cost = f"(m * {rng.randrange(3)} + sm_count * {rng.randrange(3)}) % 5 - 2"
    rules = (Rule(rng.choice(RULES), "no"),)
    return variant(f"{owner.id}_{index}", owner.id, cost, rng.choice(list(RUNS_ON)), rules=rules)


def fits(candidate, x, keywords):
    first, _, *extras = candidate.tensors
    known = {item.name for item in (*extras, *candidate.selectors)}
    dimension = first.contiguous and "mn".index(first.contiguous)
    return (
        keywords.keys() <= known
        and all(extra.optional or extra.name in keywords for extra in extras)
        and all(
            keywords[s.name] == s.value if s.name in keywords else s.default or s.implied_by in keywords
            for s in candidate.selectors
        )
        and x.dtype.name in first.dtypes
        and (dimension is None or 0 in x.shape or 1 in (x.shape[dimension], x.strides[dimension]))
    )


def expected_choice(ops, variants, x, keywords):
    capability, sm_count = GPUS[x.device]
    names = {"m": x.shape[0], "n": x.shape[1], "sm_count": sm_count}
    for candidate in sorted(ops, key=lambda candidate: candidate.preference):
        if fits(candidate, x, keywords) and eval(candidate.rules[0].formula, names):
            own = [entry for entry in variants if entry["op"] == candidate.id and capability in RUNS_ON[entry["arch"]]]
            able = [entry for entry in own if eval(entry["recipe"]["rules"][0]["formula"], names)]
            if able:
                return min(able, key=lambda entry: eval(entry["cost"], names))["id"]
    return None


@pytest.mark.parametrize("seed", range(8))
def test_the_first_op_that_fits_serves_by_its_cheapest_variant(toy, driver, seed):
    rng = random.Random(seed)
    driver.device_count = len(GPUS)
    driver.capabilities[:4], driver.sm_counts[:4] = zip(*GPUS, strict=True)
    ops = [random_op(rng, index) for index in range(12)]
    variants = [random_variant(rng, owner, index) for index in range(4) for owner in ops]
    lib = toy(ops, variants)
    seen = set()
    for _ in range(1500):
        m, n, device = rng.choice([0, 1, 2, 16, rng.randrange(1000)]), rng.choice([1, 8, 16]), rng.randrange(len(GPUS))
        strides = rng.choice([(n, 1), (1, max(m, 1)), (2 * n, 2)])
        x = Tensor(m, n, strides=strides, dtype=rng.choice([bfloat16, float16]), device=device)
        offered = {"bias": Tensor(n, device=device), "mode": rng.choice(["a", "b", "c", True, False])}
        keywords = {name: value for name, value in offered.items() if rng.random() < 0.4}
        try:
            chosen = lib.explain("run", x, **keywords).variant
        except QuackcError:
            chosen = None
        assert chosen == expected_choice(ops, variants, x, keywords)
        seen.add(chosen)
    assert len(seen) > 5


def test_choices_stay_right_when_there_are_more_than_are_remembered(toy):
    lib = toy([op()], [variant(f"r{rest}", cost=f"m % 3 != {rest}") for rest in range(3)])
    rows = [*range(1, 3000)] * 2
    assert [lib.explain("run", Tensor(m, 8)).variant for m in rows] == [f"r{m % 3}" for m in rows]


def addresses(tensor):
    indices = itertools.product(*map(range, tensor.shape))
    return [
        tensor.address + 2 * sum(i * step for i, step in zip(index, tensor.strides, strict=True)) for index in indices
    ]


@pytest.fixture
def accepts(toy):
    x, out = Operand("x", ("bf16",), ("a", "b", "c")), Operand("out", ("bf16",), ("d", "e", "f"), role="output")
    lib = toy([op(tensors=(x, out))], [variant()])

    def accepts(x, out):
        try:
            return bool(lib.explain("run", x, out=out).variant)
        except QuackcError as error:
            assert "overlaps" in str(error)
            return False

    return accepts


def test_no_overlap_is_ever_accepted(accepts):
    rng = random.Random(0)

    def view():
        strides = rng.choices([0, 1, 1, 2, 3, 4, 6, 12, 24], k=3)
        return Tensor(*rng.choices([1, 2, 3], k=3), strides=strides, address=4096 + 2 * rng.randrange(24))

    accepted = [(x, out) for x, out in ((view(), view()) for _ in range(5000)) if accepts(x, out)]
    assert len(accepted) > 500
    for x, out in accepted:
        assert len(set(addresses(out)) - set(addresses(x))) == len(addresses(out))


def test_blocks_of_one_matrix_are_refused_only_if_they_meet(accepts):
    rng = random.Random(0)
    matrix = Tensor(1, 5, 7)

    def block():
        rows, columns = (slice(*sorted(rng.sample(range(size + 1), 2))) for size in (5, 7))
        return matrix[:, rows, columns]

    for x, out in ((block(), block()) for _ in range(2000)):
        assert accepts(x, out) == set(addresses(x)).isdisjoint(addresses(out))

"""Dispatch by a tuning table, batch invariance, and explanations."""

import json
from dataclasses import replace

import pytest

from quackc import QuackcError
from quackc.model.signature import Rule, Scalar
from quackc.model.tuning import write_table
from tests.runtime.fakes.bundles import gemm_manifest, manifest, op, variant, winner
from tests.runtime.fakes.tensors import Tensor

H100 = {"gpu": "Fake GPU 90", "sm_count": 132, "capability": (9, 0)}
VARIANTS = [
    variant("cheap", cost="1000"),
    variant("aligned", cost="2000", rules=(Rule("alignment(x) == 16", "x is not aligned"),)),
    variant("split", cost="3000 - hurry * 2500", batch_invariant=False),
    variant("second", cost="4000"),
]
TABLE = [
    winner("split", n=64, m=[1, 8]),
    winner("aligned", n=64, m=[9, 32]),
    winner("second", n=64, m=[1, 4]) | {"batch_invariant": True},
]


@pytest.fixture
def tuned(load):
    copy = replace(op(), scalars=(Scalar("hurry", "i64", 0),))
    return lambda table=TABLE, **options: load(manifest([copy], VARIANTS) | {"tuning": table}, **options)


def launched(lib, driver, *tensors):
    for tensor in tensors:
        lib.run(tensor)
    return [launch.kernel for launch in driver.launches[-len(tensors) :]]


def test_an_entry_serves_just_its_sizes_on_the_first_call_and_on_later_ones(tuned, driver):
    lib = tuned()
    tensors = [Tensor(m, n) for m, n in [(1, 64), (8, 64), (9, 64), (32, 64), (33, 64), (8, 72)]]
    assert launched(lib, driver, *tensors * 2) == ["split", "split", "aligned", "aligned", "cheap", "cheap"] * 2


def test_another_gpu_does_not_use_an_entry(tuned, driver):
    driver.sm_counts[1] = 114
    assert launched(tuned(), driver, Tensor(8, 64), Tensor(8, 64, device=1)) == ["split", "cheap"]
    assert launched(tuned([TABLE[0] | {"gpu": "Fake GPU 9"}]), driver, Tensor(8, 64)) == ["cheap"]


def test_the_cost_model_takes_over_where_the_winners_rules_fail(tuned, driver):
    lib, x = tuned(), Tensor(16, 65)[:, :64]
    assert launched(lib, driver, Tensor(16, 64), x) == ["aligned", "cheap"]
    assert "names aligned, but x is not aligned (here alignment(x) = 2 bytes)" in lib.explain("run", x).reason


def test_an_explanation_ranks_the_candidates_and_launches_nothing(tuned, driver):
    lib, x = tuned(), Tensor(8, 65)[:, :64]
    found = lib.explain("run", x)
    assert (found.variant, found.reason) == ("split", "the tuning table names it.")
    ranking = [(item.variant, item.cost, bool(item.obstacle), item.tuned) for item in found.candidates]
    assert ranking == [("cheap", 1000, 0, 0), ("split", 3000, 0, 1), ("second", 4000, 0, 0), ("aligned", 2000, 1, 0)]
    assert lib.explain("run", x, variant="second")[:2] == ("second", "the call asks for it.")
    assert (driver.launch_count, driver.loads) == (0, 0)


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_sizes_alone_are_explained_as_the_call_would_be_with_no_driver(tuned, batch_invariant):
    lib = tuned(batch_invariant=batch_invariant)
    away = tuned(batch_invariant=batch_invariant, driver="absent.so")
    for m, n, hurry in [(m, n, hurry) for m in (1, 5, 9, 33) for n in (64, 65) for hurry in (0, 1)]:
        supposed = away.explain_sizes("copy", {"m": m, "n": n, "hurry": hurry}, **H100)
        assert supposed == lib.explain("run", Tensor(m, n), hurry=hurry)
    assert away.explain_sizes("copy", {"m": 1, "n": 64}, **H100 | {"capability": (8, 0)}).variant is None


@pytest.mark.parametrize(
    ("op_id", "sizes", "message"),
    [
        ("paste", {}, "no op paste"),
        ("copy", {"m": 1}, "n is missing"),
        ("copy", {"m": 1, "n": 1, "k": 1}, "k is neither"),
        ("copy", {"m": 2**31, "n": 1}, "m must be at least 0 and below"),
        ("copy", {"m": "1", "n": 1}, "m must be an integer"),
    ],
)
def test_bad_sizes_are_refused(tuned, refused, op_id, sizes, message):
    with refused(message):
        tuned().explain_sizes(op_id, sizes, **H100)


def test_a_batch_invariant_library_takes_the_second_winner_and_never_a_barred_variant(tuned, driver, refused):
    lib = tuned(batch_invariant=True)
    assert launched(lib, driver, *(Tensor(m, 64) for m in (4, 5, 9))) == ["second", "cheap", "aligned"]
    assert lib.explain("run", Tensor(99, 64), hurry=1).variant == "cheap"
    with refused("batch_invariant=True", "variant split cannot serve"):
        lib.run(Tensor(4, 64), variant="split")


def test_split_k_and_random_rounding_are_not_batch_invariant(gemms, refused):
    kernels = "dtype: bf16, tile: 64x64, cluster: 1x1, split_k: [1, 2], rounding: [nearest, stochastic]"
    lib, x, w = gemms(kernels, batch_invariant=True), Tensor(8, 512), Tensor(64, 512)
    barred = [item.variant for item in lib.explain("linear", x, w).candidates if item.obstacle]
    assert barred == [
        v["id"] for v in gemm_manifest(kernels)["variants"] if "bf16_kkn" in v["id"] and "split2" in v["id"]
    ]
    assert barred
    with refused("batch_invariant=True", "no variant of gemm_bf16_stochastic_kkn_none"):
        lib.linear(x, w, seed=1)


def test_a_newer_table_replaces_the_bundles_and_its_strangers_are_dropped(tuned, driver, tmp_path):
    write_table(tmp_path / "new.json", [winner("second", n=64, m=[9, 9]), winner("removed", n=64, m=[1, 8])])
    with pytest.warns(UserWarning, match="1 tuning entry is dropped.*removed"):
        lib = tuned(tuning=tmp_path / "new.json")
    assert launched(lib, driver, *(Tensor(m, 64) for m in (8, 9, 10))) == ["cheap", "second", "cheap"]


def table_of(entry):
    return json.dumps({"format_version": 1, "entries": [entry]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "There is no tuning table"),
        ("{", "is not a tuning table"),
        ("[]", "is not a tuning table"),
        ('{"format_version": 2}', "Upgrade quackc"),
        (table_of(7), "entry 1 is malformed"),
        (table_of(TABLE[0] | {"sm_count": "132"}), "entry 1 is malformed"),
        (table_of(winner("cheap", n=64, m=[8, 1])), "entry 1 is malformed"),
        (table_of(winner("cheap", n=64, m=8)), "entry 1 is malformed"),
        (table_of(winner("cheap", n=2**31, m=[1, 8])), "entry 1 is malformed"),
        (table_of(winner("cheap", k=64, m=[1, 8])), "the tuning of op copy: it has no axis 'k'"),
    ],
)
def test_a_bad_table_is_refused(tuned, tmp_path, text, message):
    if text:
        (tmp_path / "table.json").write_text(text)
    with pytest.raises(QuackcError, match=message):
        tuned(tuning=tmp_path / "table.json").run(Tensor(8, 64))

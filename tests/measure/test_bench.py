import json
from functools import partial

import pytest
from click.testing import CliRunner

pytest.importorskip("torch")

import standin

from quackc.cli import main
from quackc.measure.bench import Bench
from quackc.measure.shapes import Shape
from quackc.measure.timing import Timing, race
from quackc.measure.workload import Workload

PLAIN, GATED = "gemm_bf16_kkn_none", "gemm_bf16_kkn_swiglu"


class Ledger:
    """A clock that moves only when a call says what it cost."""

    def __init__(self):
        self.now = 0

    def chain(self, call, length):
        return lambda: [call(place) for place in range(length)]

    def mark(self):
        return self.now

    def microseconds(self, start, end):
        return end - start


class Priced(Ledger):
    """Makes each call once. cuBLAS costs 30, a gated op 25, and any other 20."""

    def chain(self, call, length):
        narrow = call(length - 1).shape[1] == 20
        cost = 30 if "_cublas" in call.__qualname__ else 25 if narrow else 20
        return lambda: setattr(self, "now", self.now + cost * length)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    def run(*arguments, kinds=("general",)):
        ops = [
            standin.make_op(),
            standin.make_op(epilogue="swiglu"),
            standin.make_op(a_major="m", b_major="n", d_major="m", out_dtype="f32", add_to_output=True),
            standin.make_op(batched=True),
        ]
        manifest = standin.make_manifest(ops, kinds)
        (tmp_path / "manifest.json").write_text(json.dumps(manifest))
        monkeypatch.setattr("quackc.cli.bench.find_gpu", lambda _: standin.GPU)
        monkeypatch.setattr("quackc.runtime.Library", lambda _: standin.Library(manifest))
        monkeypatch.setattr("quackc.measure.bench.Bench", partial(Bench, clock=Priced(), rotation_bytes=20_000))
        return CliRunner().invoke(main, ["bench", str(tmp_path), *arguments], catch_exceptions=False)

    return run


def test_rivals_take_turns_in_changing_order_and_only_warm_runs_count():
    clock, order = Ledger(), []

    def rival(name, cost, place):
        clock.now += cost
        order.append(name * (place == 0))

    timings = race({name: partial(rival, name, cost) for name, cost in zip("abc", (1, 2, 3), strict=True)}, 4, 3, clock)
    runs = "".join(order)
    rounds = [runs[start : start + 6 : 2] for start in (0, 6, 12)]
    assert runs[::2] == runs[1::2]
    assert all(sorted(turns) == list("abc") for turns in rounds)
    assert len(set(rounds)) > 1
    assert {name: timing.samples for name, timing in timings.items()} == {"a": (1,) * 3, "b": (2,) * 3, "c": (3,) * 3}


def test_an_outlier_moves_neither_median_nor_spread():
    timing = Timing((9, 11, 10, 500, 8))
    assert (timing.median, timing.spread) == (10, 0.2)


def test_weights_rotate_through_300_mb():
    assert Workload(Shape(16, 4096, 4096), "cpu").copies == 9


def test_an_epilogue_races_cublas_and_the_plain_op(bench):
    result = bench("--shape", "130x40x72", "--shape", "1x40x72", "--op", "*swiglu", "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 0
    assert [(row["op"], row["m"]) for row in report["results"]] == [(PLAIN, 130), (GATED, 130), (PLAIN, 1), (GATED, 1)]
    plain, gated = report["means"]
    assert (plain["speed_over_cublas"], gated["speed_over_cublas"], gated["time_over_plain"]) == (1.5, 1.2, 1.25)
    assert report["results"][0]["limit_us"] == round(2 * (130 * 72 + 40 * 72 + 130 * 40) / 3e6, 3)


def test_any_dense_layout_is_timed_and_batched_ops_are_not(bench):
    result = bench("--shape", "13x40x72", "--op", "*", "--constant-weights")
    assert result.exit_code == 0
    assert "gemm_bf16_to_f32_add_mnm_none" in result.stdout
    assert "batched" not in result.stdout
    assert "constant_weights on" in result.stdout


def test_every_variant_times_those_that_serve_the_shape_and_are_right(bench):
    result = bench("--shape", "8x41x72", "--every-variant", "--json", kinds=("general", "aligned", "k_tail"))
    (row,) = json.loads(result.stdout)["results"]
    assert result.exit_code == 1
    assert (list(row["variants"]), list(row["faults"])) == ([f"{PLAIN}__general"], [f"{PLAIN}__k_tail"])


def test_a_wrong_result_is_reported_and_not_timed(bench):
    result = bench("--shape", "200x40x72", kinds=("unwritten",))
    assert result.exit_code == 1
    assert "WRONG" in result.stdout
    assert "x cuBLAS" not in result.stdout


@pytest.mark.parametrize("options", [["--shape", "1x2"], ["--shape", "0x8x8"], ["--op", "*batched*"]])
def test_a_bad_call_exits_with_2(bench, options):
    result = bench(*options)
    assert result.exit_code == 2
    assert options[1] in result.stderr

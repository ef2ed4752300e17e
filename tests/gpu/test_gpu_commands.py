"""The commands that need a GPU, end to end."""

import json

import pytest
from click.testing import CliRunner

from quackc.cli import main
from quackc.model.manifest import read_manifest
from quackc.model.records import read_records, record_for

pytestmark = pytest.mark.gpu


def test_check_records_every_variant(bundle, tmp_path):
    folder, path = bundle("features"), tmp_path / "records.json"
    result = CliRunner().invoke(main, ["check", str(folder), "--record", str(path)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert all(record_for(variant, read_records(path))["passed"] for variant in read_manifest(folder)["variants"])


def test_bench_times_an_epilogue_beside_its_rivals(bundle):
    options = ["--shape", "256x4096x4096", "--op", "gemm_bf16_kkn_bias", "--rounds", "1", "--json"]
    result = CliRunner().invoke(main, ["bench", str(bundle("gemm")), *options], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    plain, biased = json.loads(result.stdout)["results"]
    assert biased["rivals"]["plain op"]["us"] == plain["ours"]["us"]
    assert biased["rivals"]["cuBLAS"]["us"] == plain["rivals"]["cuBLAS"]["us"]


def test_bench_times_a_gated_op_beside_two_kernels(bundle):
    pytest.importorskip("triton")
    options = ["--shape", "256x4112x1024", "--op", "gemm_bf16_kkn_swiglu", "--rounds", "1", "--json"]
    result = CliRunner().invoke(main, ["bench", str(bundle("gemm")), *options], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert "cuBLAS + activation" in json.loads(result.stdout)["results"][-1]["rivals"]

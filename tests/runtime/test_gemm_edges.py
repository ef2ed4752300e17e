"""What the gemm recipes do about the ends of rows and tensors."""

import pytest

from tests.runtime.fakes.tensors import Tensor, int32

ANYWHERE = 2**31 - 1


def test_tma_never_stores_a_row_that_ends_inside_a_vector(gemms, driver, refused):
    x, w, out = Tensor(64, 64), Tensor(133, 64), Tensor(64, 144)[:, :133]
    gemms("dtype: bf16, tile: 128x128").linear(x, w, out=out)
    assert "general" in driver.last.kernel
    with refused("out is not aligned", "multiple of 8"):
        gemms("dtype: bf16, tile: 128x128, fallback: false").linear(x, w, out=out)


def test_cp_async_never_copies_part_of_a_vector(gemms, driver):
    lib = gemms("dtype: bf16, varlen: m, gather: true, tile: 128x128")
    x, w = Tensor(9, 64)[:, :61], Tensor(2, 128, 64)[:, :, :61]
    lib.linear(x, w, cu_seqlens_m=Tensor(3, dtype=int32), a_idx=Tensor(5, dtype=int32))
    assert "general" in driver.last.kernel
    assert (lib.passed()["a.aligned"], lib.passed()["b.aligned"]) == (0, 0)


@pytest.mark.parametrize(
    ("options", "m", "keywords", "expected"),
    [
        ("", 300, {}, (172, 72)),
        ("", 100, {}, (ANYWHERE, 72)),
        (", split_k: 2", 300, {}, (172, 72)),
        (", split_k: 3", 300, {}, (ANYWHERE, ANYWHERE)),
        (", add_to_output: true", 300, {"add_to_output": True}, (ANYWHERE, ANYWHERE)),
    ],
)
def test_an_edge_tile_moves_inside_only_where_storing_twice_is_harmless(gemms, options, m, keywords, expected):
    lib = gemms(f"dtype: bf16, tile: 128x128{options}")
    lib.linear(Tensor(m, 64), Tensor(200, 64), out=Tensor(m, 200), **keywords)
    assert (lib.passed()["last_m"], lib.passed()["last_n"]) == expected


def test_an_edge_tile_stays_put_when_the_call_works_in_place(gemms):
    lib = gemms("dtype: bf16, epilogue: linear_combination, tile: 128x128")
    x, w, out = Tensor(300, 64), Tensor(200, 64), Tensor(300, 200)
    lib.linear(x, w, c=Tensor(300, 200), out=out)
    assert lib.passed()["last_m"] == 172
    lib.linear(x, w, c=out, out=out)
    assert (lib.passed()["last_m"], lib.passed()["last_n"]) == (ANYWHERE, ANYWHERE)

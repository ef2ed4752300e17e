"""Sizes, strides and overlaps that servers meet."""

import ctypes

import pytest

pytest.importorskip("torch")

import torch
from exactly import assert_exact, assert_exact_linear, nans, product, trits

from quackc import QuackcError

pytestmark = pytest.mark.gpu


def captured_nodes():
    """How many launches the capture that is under way has taken so far."""
    driver = ctypes.CDLL("libcuda.so.1")
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    status, graph, count = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_size_t()
    assert driver.cuStreamGetCaptureInfo_v2(stream, ctypes.byref(status), None, ctypes.byref(graph), None, None) == 0
    assert driver.cuGraphGetNodes(graph, None, ctypes.byref(count)) == 0
    return count.value


def test_an_idle_rank_gets_an_empty_result_and_launches_nothing(lib):
    idle, x, w = trits(0, 4096), trits(8, 4096), trits(256, 4096)
    assert lib.linear(idle, w).shape == (0, 256)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        before = captured_nodes()
        empty = lib.linear(idle, w)
        after_idle = captured_nodes()
        lib.linear(x, w)
        after_work = captured_nodes()
    assert empty.shape == (0, 256)
    assert before == after_idle < after_work


def test_an_empty_sum_gives_the_epilogue_of_zero(lib):
    x, w, bias = trits(33, 0), trits(136, 0), trits(136)
    assert_exact_linear(lib, x, w)
    assert_exact_linear(lib, x, w, bias.expand(33, 136), bias=bias)


@pytest.mark.parametrize("m", [1, 7, 83, 129])
@pytest.mark.parametrize(("n", "k"), [(576, 7168), (2880, 2880)])
def test_ragged_tiles(lib, m, n, k):
    assert_exact_linear(lib, trits(m, k), trits(n, k))


ODD_PITCHES = {
    "N = 50257": lambda: (trits(33, 768), trits(50257, 768)),
    "row stride 65": lambda: (trits(33, 65)[:, :64], trits(256, 64)),
    "moved pointer": lambda: (trits(33 * 64 + 1)[1:].view(33, 64), trits(256, 64)),
}


@pytest.mark.parametrize("operands", ODD_PITCHES.values(), ids=ODD_PITCHES)
def test_an_odd_pitch_is_exact_or_refused_right_after_an_aligned_call(lib, library, operands):
    x, w = operands()
    aligned = trits(*x.shape), w[: len(w) // 8 * 8]
    assert_exact_linear(lib, *aligned)
    assert_exact_linear(lib, x, w)

    no_general_kernel = library("features")
    assert_exact_linear(no_general_kernel, *aligned)
    with pytest.raises(QuackcError, match="is not aligned"):
        no_general_kernel.linear(x, w)
    assert_exact_linear(no_general_kernel, *aligned)


def test_views_leave_the_other_columns_alone(lib):
    x, w, wide = trits(33, 2112)[:, :1536], trits(512, 1536), trits(33, 2048)
    expected = wide.double()
    expected[:, 512:1024] = product(x, w)
    lib.linear(x, w, out=wide[:, 512:1024])
    assert_exact(wide, expected)


@pytest.mark.parametrize("stride", [0, 1, 7, 1536])
def test_a_single_row_may_have_any_stride(library, stride):
    assert_exact_linear(library("features"), trits(1536).as_strided((1, 1536), (stride, 1)), trits(512, 1536))


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 70)])
def test_leading_dimensions_fold(lib, leading):
    x, w, residual = trits(*leading, 72), trits(136, 72), trits(*leading, 136)
    assert_exact(lib.linear(x, w, epilogue="residual", residual=residual), product(x, w) + residual)


def test_an_output_that_overlaps_is_refused(lib):
    x, w = trits(128, 128), trits(128, 128)
    for out, what in (x, "x"), (w, "w"), (nans(1, 128).expand(128, 128), "itself"):
        with pytest.raises(QuackcError, match=f"out .*overlaps {what}"):
            lib.linear(x, w, out=out)
    assert_exact_linear(lib, x, w)


def test_a_tensor_on_the_cpu_is_refused(lib):
    with pytest.raises(QuackcError, match="w is on the CPU"):
        lib.linear(trits(8, 64), trits(64, 64).cpu())


@pytest.mark.parametrize("pitch", [64, 65], ids=["aligned", "general"])
def test_an_output_of_more_than_2_to_the_31_elements(lib, pitch):
    x, w, out = trits(17000, pitch)[:, :64], trits(128256, 64), nans(17000, 128256)
    lib.linear(x, w, out=out)
    for rows in slice(64), slice(-300, None):  # an offset that wraps round would land in the first rows
        assert_exact(out[rows], product(x[rows], w))


def test_a_size_of_2_to_the_31_is_refused(lib):
    with pytest.raises(QuackcError, match=r"x .*below 2\^31"):
        lib.linear(trits(1, 64).expand(2**31, 64), trits(64, 64))


def test_c_is_not_read_when_beta_is_zero(lib):
    x, w = trits(200, 72), trits(264, 72)
    assert_exact_linear(lib, x, w, 2 * product(x, w), c=nans(200, 264), alpha=2.0, beta=0.0)


def test_c_may_be_the_output(lib):
    x, w, c = trits(200, 72), trits(264, 72), trits(200, 264)
    expected = product(x, w) + c
    lib.linear(x, w, c=c, beta=1.0, out=c)
    assert_exact(c, expected)

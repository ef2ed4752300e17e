"""Epilogues against torch itself, with no part played by the family's own reference."""

import pytest

pytest.importorskip("torch")

import torch
from exactly import DEVICE, normal, product, relative_error
from torch.nn.functional import silu

pytestmark = pytest.mark.gpu


def apply(lib, epilogue, values):
    """An f32 epilogue of exactly these bf16 values."""
    identity = torch.eye(values.shape[1], device=DEVICE, dtype=torch.bfloat16)
    return lib.linear(values, identity, epilogue=epilogue, out_dtype="f32").double()


def test_sigmoid_keeps_its_relative_accuracy_far_below_zero(library):
    x = torch.linspace(-80, 0, 64 * 64, device=DEVICE).bfloat16().view(64, 64)
    torch.testing.assert_close(apply(library("features"), "sigmoid", x), x.double().sigmoid(), rtol=1e-5, atol=0)


def test_softplus(library):
    x = torch.tensor([[1, 0, -30, -3, 19, 21, 100, 2**100]], device=DEVICE, dtype=torch.float64)
    got = apply(library("features"), "softplus", x.bfloat16())
    assert round(float(got[0, 0]), 4) == 1.3133
    torch.testing.assert_close(got, torch.nn.functional.softplus(x), rtol=1e-5, atol=0)


@pytest.mark.parametrize("layout", ["concat", "interleaved"])
def test_gate_order(library, layout):
    x, gate, up = normal(200, 256), normal(264, 256, std=0.25), normal(264, 256, std=0.02)
    w = torch.stack([gate, up], dim=int(layout == "interleaved")).flatten(0, 1)
    got = library("features").linear(x, w, epilogue="swiglu", gate_layout=layout)
    assert relative_error(got, silu(product(x, gate)) * product(x, up)) < 2**-8
    assert relative_error(got, silu(product(x, up)) * product(x, gate)) > 0.5


def test_a_swiglu_mlp_trains_as_under_autograd(library):
    lib, tokens, hidden, inner = library("training"), 333, 256, 704
    x, dy = normal(tokens, hidden), normal(tokens, hidden)
    w_in, w_out = normal(2 * inner, hidden, std=hidden**-0.5), normal(hidden, inner, std=inner**-0.5)

    h, preact = lib.linear(x, w_in, epilogue="swiglu_saved")
    y = lib.linear(h, w_out)
    dpreact, h_again = lib.gemm(dy, w_out, epilogue="dswiglu", preact=preact)
    dx = lib.gemm(dpreact, w_in)
    dw_out = lib.gemm(dy.T, h_again, out_dtype="f32")
    dw_in = torch.zeros_like(w_in, dtype=torch.float32)
    for micro_batch in slice(200), slice(200, None):
        lib.gemm(dpreact[micro_batch].T, x[micro_batch], out=dw_in, add_to_output=True)

    leaves = [tensor.double().requires_grad_() for tensor in (x, w_in, w_out)]
    gate, up = (leaves[0] @ leaves[1].T).chunk(2, dim=1)
    reference = (silu(gate) * up) @ leaves[2].T
    expected = reference.detach(), *torch.autograd.grad((reference * dy).sum(), leaves)
    errors = [relative_error(*pair) for pair in zip((y, dx, dw_in, dw_out), expected, strict=True)]
    assert all(error < 2**-7 for error in errors), errors

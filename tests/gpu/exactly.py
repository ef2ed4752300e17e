"""Operands whose products are exact, outputs among canaries, and comparisons bit for bit."""

from itertools import pairwise

import torch

from quackc.measure.compare import Judge, explain_trespass
from quackc.measure.memory import MARGIN_BYTES, Guarded, place
from quackc.model.cases import Expected

DEVICE = torch.device("cuda")


def trits(*shape):
    return torch.randint(-1, 2, shape, device=DEVICE, dtype=torch.bfloat16)


def normal(*shape, std=1.0):
    return (torch.randn(shape, device=DEVICE) * std).bfloat16()


def nans(*shape):
    return torch.full(shape, torch.nan, device=DEVICE, dtype=torch.bfloat16)


def int32(values):
    return torch.tensor(values, device=DEVICE, dtype=torch.int32)


def product(x, w):
    return x.double() @ w.double().mT


def grouped_product(x, experts, offsets):
    """NaN in the rows that no group has."""
    result = nans(len(x), experts.shape[1]).double()
    for expert, (start, end) in zip(experts, pairwise(offsets), strict=True):
        result[start:end] = product(x[start:end], expert)
    return result


def guarded(values):
    """A copy with canaries before and after it, which read as NaN. A kernel may write the copy itself."""
    memory = Guarded(values, place(values, values.ndim - 1, "packed", MARGIN_BYTES), DEVICE, filled=True)
    memory.allow_writes(None)
    return memory


def assert_canaries_live(memory):
    assert explain_trespass("out", memory) is None


def assert_exact(got, reference):
    rounded = reference.to(got.dtype)
    assert got.shape == rounded.shape
    fault = Judge(Expected(rounded, rounded)).explain("out", got)
    assert fault is None, fault


def assert_exact_linear(lib, x, w, reference=None, **keywords):
    reference = product(x, w) if reference is None else reference
    out = guarded(nans(*reference.shape))
    lib.linear(x, w, out=out.tensor, **keywords)
    assert_exact(out.tensor, reference)
    assert_canaries_live(out)


def relative_error(got, reference):
    return float((got.double() - reference).norm() / reference.norm())

"""The extension against torch's own exchange protocol. CPU tensors pass for CUDA ones on the fake driver."""

import pytest

from tests.runtime.fakes import tensors

torch = pytest.importorskip("torch")


class Disguised(torch.Tensor):
    __dlpack_c_exchange_api__ = tensors.disguise(torch.Tensor.__dlpack_c_exchange_api__)


def on_gpu(*shape):
    return torch.zeros(*shape, dtype=torch.bfloat16).as_subclass(Disguised)


def test_views_are_read_and_outputs_and_workspaces_come_from_torch(gemms):
    lib = gemms("dtype: bf16, out_dtype: [bf16, f32], persistence: dynamic, tile: 128x128")
    x = on_gpu(2, 3, 128)[..., 64:]
    y = lib.linear(x, on_gpu(32, 64), out_dtype=torch.float32)
    assert (y.shape, y.dtype, y.is_contiguous()) == ((2, 3, 32), torch.float32, True)
    passed = lib.passed()
    assert (passed["a.map"].address, passed["a.map"].byte_strides) == (x.data_ptr(), [256])
    assert (passed["out.map"].address, passed["counters"] != 0) == (y.data_ptr(), True)


def test_tensors_that_no_kernel_can_read(dense, refused):
    with refused("w is on the CPU"):
        dense.linear(on_gpu(8, 64), torch.nn.Parameter(torch.zeros(32, 64)))
    for unreadable in torch.zeros(8, 64, device="meta"), torch.zeros(8, 64).to_sparse():
        with refused("x cannot be read by DLPack"):
            dense.linear(unreadable, on_gpu(32, 64))

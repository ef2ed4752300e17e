"""vLLM's kernels, where they are installed: DeepGEMM, FlashInfer and CUTLASS for FP8, Marlin and Machete for int4.

Each gets the layout that it prefers, which is prepared before the clock starts.
"""

import importlib
import importlib.util
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quackc.families.gemm.op import problem_of
from quackc.families.gemm.packing import Packing
from quackc.families.gemm.problem import SCALE_BLOCK
from quackc.families.gemm.reference.packed import unpack_codes
from quackc.model.workloads import Baseline, Call, Workload
from quackc.tensors import bits

GROUP_ROWS = 128  # DeepGEMM's groups start at multiples of this
FLASHINFER_ROWS = 32  # vLLM takes its swapped kernel for fewer
INT4 = Packing("int4", 128)
UINT4B8 = 0x4000000100400  # vLLM's id for codes whose zero point is 8


def baselines(workload: Workload) -> Iterator[Baseline]:
    """`workload` is of a gemm op that only multiplies."""
    problem = problem_of(workload.op.options)
    if problem.fp8:
        yield from _fp8(workload)
    elif problem.packing == INT4 and not problem.grouped and (ops := _vllm_ops()):
        yield Baseline("Marlin", partial(_marlin, ops, workload), of_server=True)
        yield Baseline("Machete", partial(_machete, ops, workload), of_server=True)


def _fp8(workload: Workload) -> Iterator[Baseline]:
    options, problem, sizes = workload.op.options, problem_of(workload.op.options), workload.sizes
    types = options["dtype"], options["b_dtype"], options["out_dtype"], problem.b_scale_dtype
    if types != ("e4m3", "e4m3", "bf16", "f32") or options["d_major"] != "n" or sizes["n"] % 16 or sizes["k"] % 16:
        return
    whole_blocks = problem.scaling == "block" and sizes["k"] % SCALE_BLOCK == 0
    if whole_blocks and (deep_gemm := _deep_gemm()):
        if not problem.grouped:
            yield Baseline("DeepGEMM", partial(_dense, deep_gemm, workload), of_server=True)
        elif problem.masked:
            yield Baseline("DeepGEMM", partial(_masked, deep_gemm, workload), of_server=True)
        elif problem.varlen == "m":
            rows, groups = _padded_groups(workload)
            make = partial(_contiguous, deep_gemm, workload, rows, groups)
            yield Baseline("DeepGEMM", make, rows=rows, of_server=True)
    is_few_rows = not problem.grouped and sizes["m"] < FLASHINFER_ROWS and sizes["n"] % 64 == 0
    if whole_blocks and is_few_rows and _is_hopper() and importlib.util.find_spec("flashinfer"):
        yield Baseline("FlashInfer", partial(_flashinfer, workload), of_server=True)
    if (whole_blocks or problem.scaling in ("row", "tensor")) and not problem.grouped and (ops := _vllm_ops()):
        yield Baseline("vLLM CUTLASS", partial(_cutlass, ops, workload), of_server=True)


def _is_hopper() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


@cache
def _deep_gemm() -> Any:
    """The package itself, or else the copy inside vLLM."""
    if not _is_hopper():
        return None
    if importlib.util.find_spec("deep_gemm"):
        module = importlib.import_module("deep_gemm")
    elif _in_vllm("third_party/deep_gemm"):
        module = importlib.import_module("vllm.third_party.deep_gemm")
    else:
        return None
    if hasattr(module, "set_pdl"):
        module.set_pdl(True)  # as vLLM does
    return module


@cache
def _vllm_ops() -> Any:
    if not (torch.cuda.is_available() and (library := _in_vllm("_C_stable_libtorch.abi3.so"))):
        return None
    torch.ops.load_library(library)  # type: ignore[no-untyped-call]
    return torch.ops._C


def _in_vllm(name: str) -> Path | None:
    """Without importing it, which takes many seconds."""
    spec = importlib.util.find_spec("vllm")
    paths = [Path(folder, name) for folder in (spec and spec.submodule_search_locations) or ()]
    return next(filter(Path.exists, paths), None)


def _rotating(workload: Workload, multiply: Any, out: Tensor) -> Call:
    def call(place: int) -> Tensor:
        turn = workload.turns[place % len(workload.turns)]
        multiply(turn["b"], turn["b_scale"])
        return out

    return call


def _for_tma(scales: Tensor) -> Tensor:
    """With M contiguous, and each column aligned to 16 bytes."""
    rows = scales.shape[-2]
    padded = scales.new_zeros((*scales.shape[:-2], scales.shape[-1], rows + -rows % 4)).mT[..., :rows, :]
    return padded.copy_(scales)


def _dense(deep_gemm: Any, workload: Workload) -> Call:
    a, out = (workload.operands["a"], _for_tma(workload.operands["a_scale"])), workload.operands["out"]
    return _rotating(workload, lambda *b: deep_gemm.fp8_gemm_nt(a, b, out), out)


def _flashinfer(workload: Workload) -> Call:
    multiply = importlib.import_module("flashinfer.gemm").fp8_blockscale_gemm_sm90
    a, a_scale, out = workload.operands["a"], _for_tma(workload.operands["a_scale"]), workload.operands["out"]
    return _rotating(workload, lambda b, b_scale: multiply(a, b, a_scale, b_scale, out), out)


def _masked(deep_gemm: Any, workload: Workload) -> Call:
    operands = workload.operands
    a, rest = (operands["a"], _for_tma(operands["a_scale"])), (operands["masked_m"], workload.sizes["rows"])
    multiply = deep_gemm.m_grouped_fp8_gemm_nt_masked
    return _rotating(workload, lambda *b: multiply(a, b, operands["out"], *rest), operands["out"])


def _padded_groups(workload: Workload) -> tuple[Tensor, Tensor]:
    """Where each row goes when groups are padded, and the group of each padded row, or -1."""
    counts = workload.operands["cu_seqlens_m"].diff().long()
    padding = -counts % GROUP_ROWS
    own = torch.repeat_interleave(counts)
    rows = torch.arange(len(own), device=own.device) + (padding.cumsum(0) - padding)[own]
    groups = own.new_full((int((counts + padding).sum()),), -1).index_copy_(0, rows, own)
    return rows, groups.int()


def _contiguous(deep_gemm: Any, workload: Workload, rows: Tensor, groups: Tensor) -> Call:
    def padded(matrix: Tensor) -> Tensor:
        return matrix.new_zeros((len(groups), matrix.shape[1])).index_copy_(0, rows, matrix)

    operands = workload.operands
    a = padded(bits(operands["a"])).view(operands["a"].dtype), _for_tma(padded(operands["a_scale"]))
    out = padded(operands["out"])
    return _rotating(workload, lambda *b: deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, out, groups), out)


def _cutlass(ops: Any, workload: Workload) -> Call:
    """It accumulates fast unless the scales are in blocks."""
    a, a_scale, out = (workload.operands[name] for name in ("a", "a_scale", "out"))
    if workload.op.options["scaling"] != "block":
        multiply, by_row = ops.cutlass_scaled_mm, a_scale.view(-1, 1)
        return _rotating(workload, lambda b, scale: multiply(out, a, b.T, by_row, scale.view(1, -1), None), out)
    by_column = a_scale.T.contiguous().T
    return _rotating(workload, lambda b, scale: ops.cutlass_scaled_mm(out, a, b.T, by_column, scale.T, None), out)


def _as_gptq(workload: Workload) -> tuple[Tensor, Tensor]:
    """Eight codes in each word of (K / 8, N), and the scales as (groups, N)."""
    codes = unpack_codes(workload.operands["b"], "int4")
    return (codes[:, ::2] + codes[:, 1::2] * 16).view(torch.int32).T, workload.operands["b_scale"][..., 0]


def _with_copies(workload: Workload, multiply: Any, *weights: Tensor) -> Call:
    copies = [[each.clone() for each in weights] for _ in workload.turns]
    return lambda place: multiply(*copies[place % len(copies)])


def _marlin(ops: Any, workload: Workload) -> Call:
    (words, scales), (m, n, k) = _as_gptq(workload), (workload.sizes[axis] for axis in "mnk")
    a, out, locks = workload.operands["a"], workload.operands["out"], words.new_zeros(1024)
    repacked = ops.gptq_marlin_repack(words.contiguous(), words.new_empty(0), k, n, 4, False)
    shuffled = scales.reshape(len(scales), -1, 8, 8).transpose(2, 3).flatten(1)
    flags = {"is_k_full": True, "use_atomic_add": False, "use_fp32_reduce": True, "is_zp_float": False}

    def multiply(b: Tensor, b_scale: Tensor) -> Any:
        unused = [None] * 5  # other scales, zero points and the activation order
        return ops.marlin_gemm(a, out, b, None, b_scale, *unused, locks, UINT4B8, m, n, k, *flags.values())

    return _with_copies(workload, multiply, repacked, shuffled)


def _machete(ops: Any, workload: Workload) -> Call:
    (words, scales), a = _as_gptq(workload), workload.operands["a"]

    def multiply(b: Tensor, b_scale: Tensor) -> Any:
        return ops.machete_mm(a, b, UINT4B8, None, b_scale, None, INT4.group_size, None, None, None)

    return _with_copies(workload, multiply, ops.machete_prepack_B(words, a.dtype, UINT4B8, a.dtype), scales)

"""The peer of a gated op: cuBLAS, and then one Triton kernel for the whole activation. Loaded by its path."""

from collections.abc import Callable
from functools import cache, partial
from itertools import product

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from quackc.families.gemm.expression import GATED
from quackc.measure.lineup import product_of
from quackc.model.signature import Op

NAME = "cuBLAS + activation"
TOLERANCE = 2**-5  # gate and up are rounded to 16 bits on their way between the two kernels
WIDTHS = (1024, 2048)  # with four warps, a thread moves 16 or 32 bytes of each operand


@triton.jit  # type: ignore[untyped-decorator]
def _activate(  # type: ignore[no-untyped-def]
    preact, out, columns, function: tl.constexpr, width: tl.constexpr, overlap: tl.constexpr
):
    blocks_a_row = tl.cdiv(columns, width)
    row = (tl.program_id(0) // blocks_a_row).to(tl.int64)
    column = tl.program_id(0) % blocks_a_row * width + tl.arange(0, width)
    inside = column < columns
    if overlap:
        gdc_wait()
        gdc_launch_dependents()
    gates = preact + row * columns * 2 + column
    gate, up = tl.load(gates, inside).to(tl.float32), tl.load(gates + columns, inside).to(tl.float32)
    if function == "glu":
        value = tl.sigmoid(gate) * up
    elif function == "reglu":
        value = tl.maximum(gate, 0.0) * up
    elif function == "geglu":
        value = gate * tl.sigmoid(gate * (1.5957691216 + 0.0713548163 * gate * gate)) * up
    elif function == "swiglu":
        value = gate * tl.sigmoid(gate) * up
    else:
        gate = tl.minimum(gate, 7.0)
        value = gate * tl.sigmoid(1.702 * gate) * (tl.clamp(up, -7.0, 7.0) + 1.0)
    tl.store(out + row * columns + column, value, inside)


def candidates(op: Op, m: int, n: int, k: int) -> dict[str, Callable[..., None]]:
    options = op.options
    function = options["epilogue"]
    only_gated = op.id == product_of(op).id.removesuffix("none") + function
    if not (
        function in GATED and only_gated and options["d_major"] == "n" and options["out_dtype"] == options["dtype"]
    ):
        return {}

    @cache
    def scratch(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty((m, n), dtype=dtype, device=device)

    def run(width: int, overlap: bool, a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
        preact = torch.mm(a, b.T, out=scratch(out.dtype, out.device))
        grid = (m * triton.cdiv(n // 2, width),)
        _activate[grid](preact, out, n // 2, function, width, overlap, num_warps=4, launch_pdl=overlap)

    return {f"{width}{'_pdl' * pdl}": partial(run, width, pdl) for width, pdl in product(WIDTHS, (False, True))}

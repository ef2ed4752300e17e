"""The plug-in's calls of a library. Each function is one step of a model, and one custom op under torch.compile.

Activations are matrices with a row for each token. A step returns a tuple of new tensors.
"""

from typing import Any

import torch
from torch import Tensor

from quackc.vllm.formats import BLOCK, Quantisation

Tensors = tuple[Tensor, ...]
_WORKSPACE_BYTES = 2**20
_workspaces: dict[torch.device, Tensor] = {}


def _tupled(results: Any) -> Tensors:
    return results if isinstance(results, tuple) else (results,)


def empty_scales(x: Tensor, blocks: int) -> Tensor:
    """With the tokens contiguous and each block's aligned to 16 bytes, as a dense GEMM reads them fastest."""
    rows = x.shape[0]
    return x.new_empty_strided((rows, blocks), (1, (rows + 3) // 4 * 4), dtype=torch.float32)


def _block_scales(x: Tensor, columns: int) -> Tensor:
    return empty_scales(x, -(-columns // BLOCK))


def _quantising(x: Tensor, to: Quantisation, static_scale: Tensor | None) -> dict[str, Any]:
    if to.scaling == "tensor":
        return {"scale": static_scale}
    if to.scaling == "row":
        return {"scaling": "row"}
    return {"scaling": "block", "power_of_two": to.power_of_two or None, "out_scale": _block_scales(x, x.shape[1])}


def _by_row(scale: Tensor, *shape: int) -> Tensor:
    """A scale for each row of a matrix, or of each of a stack, from those or from one for the whole matrix."""
    return scale.view(*shape[:-1], -1).expand(shape)


def quantise(lib: Any, x: Tensor, static_scale: Tensor | None, *, to: Quantisation) -> Tensors:
    return _tupled(lib.quantise(x, **_quantising(x, to, static_scale)))


def norm(
    lib: Any,
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    static_scale: Tensor | None,
    *,
    to: Quantisation | None,
    **options: Any,
) -> Tensors:
    """The norm, then its scales if it has any, and then the sum with the residual if there is one."""
    if to:
        options |= _quantising(x, to, static_scale) | {"out_dtype": "e4m3"}
    return _tupled(lib.rmsnorm(x, weight, residual=residual, **options))


def linear(lib: Any, x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensors:
    return (lib.linear(x, weight, bias=bias, **options),)


def fp8_linear(
    lib: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    x_scale: Tensor,
    weight_scale: Tensor,
    *,
    scaling: str,
    quantise_from: int | None = None,
    **options: Any,
) -> Tensors:
    """With `quantise_from`, a gated result is quantised by block: from so many tokens on, by the GEMM itself."""
    if scaling != "block":
        weight = weight.t()  # vLLM holds these as (K, N)
        if scaling == "row":
            x_scale, weight_scale = _by_row(x_scale, x.shape[0]), _by_row(weight_scale, weight.shape[0])
    options |= {"bias": bias, "a_scale": x_scale, "b_scale": weight_scale, "scaling": scaling}
    if quantise_from is None:
        return (lib.linear(x, weight, **options),)
    out_scale = _block_scales(x, weight.shape[0] // 2)
    if x.shape[0] < quantise_from:
        return _tupled(lib.quantise(lib.linear(x, weight, **options), scaling="block", out_scale=out_scale))
    return _tupled(lib.linear(x, weight, **options | {"out_dtype": "e4m3", "out_scale": out_scale}))


def rope(
    lib: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    table: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    **options: Any,
) -> Tensors:
    """In place: the norms of q and k, their rotation, and the write of k and v to the paged cache."""
    options |= {"v": v, "k_cache": k_cache, "v_cache": v_cache, "slot_mapping": slots}
    lib.rope(q, k, positions, table, q_weight=q_weight, k_weight=k_weight, q_out=q, k_out=k, **options)
    return ()


def _workspace(like: Tensor) -> Tensor:
    """Made at the first call, and so outside the pool of weights, whose contents sleep mode discards."""
    if (found := _workspaces.get(like.device)) is None:
        found = _workspaces[like.device] = like.new_zeros(_WORKSPACE_BYTES, dtype=torch.uint8)
    return found


def sort_tokens(
    lib: Any,
    x: Tensor,
    scores: Tensor,
    chosen: Tensor | None,
    score_bias: Tensor | None,
    expert_map: Tensor | None,
    up: Tensor,
    routing: dict[str, Any],
) -> tuple[dict[str, Any], Tensor, Tensor, Tensor]:
    """`scores` are the router's logits or, if vLLM has `chosen` each token's experts already, their weights."""
    workspace = _workspace(x)
    routing = routing | {"expert_map": expert_map, "workspace": workspace}
    if chosen is None:
        local = None if expert_map is None else up.shape[0]
        offsets, tokens, _, places, _, scores = lib.moe_route(scores, bias=score_bias, local_experts=local, **routing)
    else:
        offsets, tokens, _, places = lib.moe_sort(chosen, scores, local_experts=up.shape[0], **routing)
    return {"cu_seqlens_m": offsets, "workspace": workspace}, tokens, places, scores


def experts(
    lib: Any,
    x: Tensor,
    scores: Tensor,
    chosen: Tensor | None,
    score_bias: Tensor | None,
    expert_map: Tensor | None,
    up: Tensor,
    down: Tensor,
    up_scale: Tensor | None,
    down_scale: Tensor | None,
    *,
    activation: str,
    to: Quantisation | None,
    **routing: Any,
) -> Tensors:
    grouped, tokens, places, scores = sort_tokens(lib, x, scores, chosen, score_bias, expert_map, up, routing)
    if to:
        grouped["scaling"] = to.scaling
    gated = {"a_idx": tokens, "epilogue": activation, **grouped}
    if to is None or up_scale is None or down_scale is None:
        rows = lib.linear(lib.linear(x, up, **gated), down, **grouped)
    else:
        x8, x_scale = lib.quantise(x, scaling=to.scaling)
        if to.scaling == "block":
            h8, h_scale = lib.linear(x8, up, a_scale=x_scale, b_scale=up_scale, out_dtype="e4m3", **gated)
        else:
            up_scale, down_scale = _by_row(up_scale, *up.shape[:2]), _by_row(down_scale, *down.shape[:2])
            h = lib.linear(x8, up, a_scale=x_scale, b_scale=up_scale, out_dtype=x.dtype, **gated)
            h8, h_scale = lib.quantise(h, scaling="row")
        rows = lib.linear(h8, down, a_scale=h_scale, b_scale=down_scale, out_dtype=x.dtype, **grouped)
    return (lib.moe_combine(rows, places, weights=scores),)

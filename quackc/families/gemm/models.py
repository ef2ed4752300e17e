"""The dense layers of a decoder-only transformer, from its Hugging Face config.json."""

import json
import os
from typing import Any, NamedTuple

from quackc.model.dtypes import spellings
from quackc.model.errors import BadCall

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_GATED_EPILOGUES = {"silu": "swiglu", "swish": "swiglu", "gelu_pytorch_tanh": "geglu"}


class Layer(NamedTuple):
    """One rank's share of a weight."""

    name: str
    n: int
    k: int
    epilogues: tuple[str, ...]  # those that a server may run it with, the plain one first


def layers(config_path: str | os.PathLike[str], tp: int = 1) -> list[Layer]:
    """The fused QKV, output, fused gate-up and down projections, cut over `tp` ranks as serving engines cut them."""
    config = _read(config_path)

    def size(field: str, default: int | None = None) -> int:
        value = default if config.get(field) is None else config[field]
        if type(value) is not int or not 0 < value < 2**24:
            found = f"{field} is {value!r}, and must be a positive integer" if field in config else f"it has no {field}"
            raise BadCall(f"{config_path}: {found}. For a model unlike Llama, list its shapes instead.")
        return value

    def share(what: str, count: int) -> int:
        if tp < 1 or count % tp:
            raise BadCall(f"{config_path}: its {count} {what} cannot be shared evenly among {tp} ranks")
        return count // tp

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    head_dim, kv_heads = size("head_dim", hidden // heads), size("num_key_value_heads", heads)
    query = share("attention heads", heads) * head_dim
    replicated = tp % kv_heads == 0  # ranks that outnumber the KV heads hold a copy of one each
    key = (1 if replicated else share("KV heads", kv_heads)) * head_dim
    inner = share("intermediate columns", size("intermediate_size"))
    gated = _GATED_EPILOGUES.get(str(config.get("hidden_activation") or config.get("hidden_act") or "silu"))
    if not gated:
        raise BadCall(f"{config_path}: its MLP is not gated by SiLU or tanh GELU. List its shapes instead.")
    return [
        Layer("qkv", query + 2 * key, hidden, ("none",)),
        Layer("o", hidden, query, ("none", "residual")),
        Layer("gate_up", 2 * inner, hidden, ("none", gated)),
        Layer("down", hidden, inner, ("none", "residual")),
    ]


def model_dtype(config_path: str | os.PathLike[str]) -> str:
    """What the model is served in. Engines serve an f32 checkpoint, or one that does not say, in bf16."""
    config = _read(config_path)
    return "f16" if (config.get("dtype") or config.get("torch_dtype")) in spellings("f16") else "bf16"


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            config = json.load(file)
    except OSError as error:
        raise BadCall(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BadCall(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise BadCall(f"{path} is not a model's config.json: it holds no object")
    if isinstance(config.get("text_config"), dict):  # the language model of a multimodal one
        config |= {field: value for field, value in config["text_config"].items() if value is not None}
    if experts := next((field for field in _EXPERT_COUNTS if config.get(field)), None):
        raise BadCall(
            f"{path} is a mixture of experts ({experts} is {config[experts]}), and only dense models are read"
        )
    for field, what in ("kv_lora_rank", "latent attention"), ("quantization_config", "quantised weights"):
        if config.get(field):
            raise BadCall(f"{path} has {what} ({field}), which is not supported. List its shapes instead.")
    return config

import json

import pytest

from quackc.families.gemm.models import layers, model_dtype
from quackc.model.errors import BadCall
from tests.project import ROOT

MODELS = ROOT / "kernel_specs" / "models"
SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 8, "num_key_value_heads": 2}


@pytest.fixture
def config(tmp_path):
    def write(content):
        (tmp_path / "config.json").write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / "config.json"

    return write


@pytest.mark.parametrize(
    ("name", "tp", "sizes"),
    [
        ("llama-3-8b", 1, [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]),
        ("llama-3-70b", 8, [(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)]),
        ("llama-3-70b", 16, [(768, 8192), (8192, 512), (3584, 8192), (8192, 1792)]),  # KV heads are replicated
        ("mistral-small-24b", 1, [(6144, 5120), (5120, 4096), (65536, 5120), (5120, 32768)]),  # head_dim is given
        ("phi-3-mini", 1, [(9216, 3072), (3072, 3072), (16384, 3072), (3072, 8192)]),
    ],
)
def test_the_shipped_models(name, tp, sizes):
    assert [(layer.n, layer.k) for layer in layers(MODELS / f"{name}.json", tp)] == sizes


def test_a_multimodal_model_gives_its_language_model(config):
    text = SMALL | {"hidden_activation": "gelu_pytorch_tanh", "torch_dtype": None, "head_dim": None}
    path = config({"torch_dtype": "float16", "hidden_size": 7, "text_config": text})
    assert (layers(path)[2], model_dtype(path)) == (("gate_up", 192, 64, ("none", "geglu")), "f16")


@pytest.mark.parametrize(
    ("content", "tp", "message"),
    [
        ("{", 1, "is not JSON"),
        ([], 1, "holds no object"),
        ({"n_embd": 768}, 1, "has no hidden_size"),
        (SMALL | {"intermediate_size": "96"}, 1, "must be a positive integer"),
        ({"text_config": SMALL | {"num_local_experts": 8}}, 1, "mixture of experts"),
        (SMALL | {"kv_lora_rank": 512}, 1, "latent attention"),
        (SMALL | {"quantization_config": {"bits": 4}}, 1, "quantised"),
        (SMALL | {"hidden_act": "relu"}, 1, "not gated"),
        (SMALL, 3, "8 attention heads cannot be shared evenly among 3 ranks"),
    ],
)
def test_an_unsupported_model_is_refused(config, content, tp, message):
    with pytest.raises(BadCall, match=message):
        layers(config(content), tp)

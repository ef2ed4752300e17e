"""Real vLLM on one GPU, with whichever plug-in wheels are installed. Run it again with VLLM_PLUGINS= for stock vLLM.

Usage: python scripts/vllm_figures.py speed CONFIG_JSON [--layers N] [--engine JSON]
       python scripts/vllm_figures.py accuracy CHECKPOINT [--engine JSON]

`speed` has random weights, and starts with empty caches. `accuracy` compares log-probabilities with those of
transformers' model in f32. Each prints one line of JSON. `--engine` gives more arguments of vllm.LLM.
"""

import argparse
import json
import os
import random
import re
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

BATCHES, CONTEXT, PREFILL = (1, 16, 64), 1024, 4096
STEPS = 48
KINDS = {  # by the first pattern that a kernel's name has
    "attention": "flash::|FlashAttn",
    "experts": "fused_moe_kernel|_varm_",
    "routing and combining": "moe|topkGating|expert",
    "GEMMs": "nvjet|[gG]emm|gemv|splitK|cutlass_3x",
    "norms, gates and quantising": "silu|act_and_mul|rms_?norm|rsqrt|quant",
    "rope and the KV write": "^rope|reshape_and_cache|^triton_",
    "other": "",
}


def start_engine(folder: Path, **arguments: Any) -> Any:
    """In this process, with caches of its own, and otherwise with vLLM's defaults."""
    caches = tempfile.mkdtemp()
    for name in "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR":
        os.environ[name] = f"{caches}/{name.lower()}"
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_USE_FLASHINFER_SAMPLER="0", VLLM_NO_USAGE_STATS="1")
    import vllm

    return vllm.LLM(str(folder), skip_tokenizer_init=True, gpu_memory_utilization=0.05, **arguments)


def random_engine(config: Path, layers: int | None, tokens: int, **arguments: Any) -> Any:
    """With room for so many tokens in its KV cache."""
    settings, folder = json.loads(config.read_text()), Path(tempfile.mkdtemp())
    settings["num_hidden_layers"] = layers or settings["num_hidden_layers"]
    (folder / "config.json").write_text(json.dumps(settings))
    head_size = settings.get("head_dim", settings["hidden_size"] // settings["num_attention_heads"])
    token_bytes = settings["num_hidden_layers"] * settings["num_key_value_heads"] * head_size * 4
    room = max(tokens, 8192) + 256
    arguments = {"load_format": "dummy", "max_model_len": 8192, "kv_cache_memory_bytes": room * token_bytes} | arguments
    return start_engine(folder, **arguments)


def greedy(tokens: int, **options: Any) -> Any:
    import vllm

    return vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options)


def prompts(llm: Any, count: int, length: int) -> list[dict[str, list[int]]]:
    vocabulary = range(llm.model_config.get_vocab_size())
    return [{"prompt_token_ids": random.choices(vocabulary, k=length)} for _ in range(count)]


@contextmanager
def decoding(llm: Any, batch: int) -> Iterator[Callable[[], object]]:
    """A function that takes one step for all these sequences, whose contexts pass CONTEXT halfway through STEPS."""
    engine = llm.llm_engine
    names = [f"{batch}-{random.random()}" for _ in range(batch)]
    for name, prompt in zip(names, prompts(llm, batch, CONTEXT - 8 - STEPS // 2), strict=True):
        engine.add_request(name, prompt, greedy(STEPS + 32))
    while len(engine.step()) < batch:
        pass
    for _ in range(8):
        engine.step()
    yield engine.step
    engine.abort_request(names)
    while engine.has_unfinished_requests():
        engine.step()


def microseconds(work: Callable[[], object], count: int) -> int:
    marks = [time.perf_counter()]
    for _ in range(count):
        work()
        marks.append(time.perf_counter())
    return round(statistics.median(marks[place + 1] - marks[place] for place in range(count)) * 1e6)


def by_kind(work: Callable[[], object], count: int) -> dict[str, int]:
    """The GPU's microseconds in one `work`. Where kernels overlap, the time goes to the one that ends first."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda.synchronize()
        for _ in range(count):
            work()
        torch.cuda.synchronize()
    kernels = [event for event in profile.events() or () if event.device_type.name == "CUDA"]
    totals: Counter[str] = Counter()
    counted_to = min(kernel.time_range.start for kernel in kernels)
    for kernel in sorted(kernels, key=lambda kernel: kernel.time_range.end):
        kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, kernel.name))
        totals[kind] += kernel.time_range.end - max(kernel.time_range.start, counted_to)
        counted_to = kernel.time_range.end
    return {kind: round(total / count) for kind, total in totals.most_common()}


def step_figures(llm: Any, measure: Callable[[Callable[[], object], int], Any], steps: int, prefills: int) -> Any:
    figures = {}
    for batch in BATCHES:
        with decoding(llm, batch) as step:
            figures[f"decode {batch}"] = measure(step, steps)

    def prefill() -> None:
        llm.generate(prompts(llm, 1, PREFILL), greedy(1), use_tqdm=False)

    prefill()
    return figures | {f"prefill {PREFILL}": measure(prefill, prefills)}


def speed(config: Path, layers: int | None, engine: dict[str, Any]) -> dict[str, Any]:
    start = time.perf_counter()
    llm = random_engine(config, layers, max(BATCHES) * (CONTEXT + 80), **engine)
    llm.generate(prompts(llm, 1, 32), greedy(1), use_tqdm=False)
    figures = {"first_token_s": round(time.perf_counter() - start, 1), "us": step_figures(llm, microseconds, STEPS, 7)}
    return figures | {"us_by_kind": step_figures(llm, by_kind, 8, 1)}  # last, since a profiler slows what follows


def exact_model(checkpoint: Path) -> Any:
    """transformers' model in f32, with any FP8 weights, or compressed-tensors' symmetric int4, dequantised."""
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    stored = {name: value for path in checkpoint.glob("*.safetensors") for name, value in load_file(path).items()}
    for name in [key.removesuffix("_packed") for key in stored if key.endswith("_packed")]:
        codes = stored.pop(f"{name}_packed")[..., None] >> torch.arange(0, 32, 4) & 15
        scales = stored.pop(f"{name}_scale").float()[..., None]
        stored[name] = ((codes.view(*scales.shape[:2], -1) - 8) * scales).flatten(1)
    weights = {name: value.float() for name, value in stored.items() if not re.search("_(scale(_inv)?|shape)$", name)}
    for name, weight in weights.items():
        if (blocks := stored.get(f"{name}_scale_inv")) is not None:
            weight *= (
                blocks.float().repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight), : weight.shape[1]]
            )
        weight *= stored.get(f"{name}_scale", 1)
    settings, folder = json.loads((checkpoint / "config.json").read_text()), Path(tempfile.mkdtemp())
    settings.pop("quantization_config", None)
    (folder / "config.json").write_text(json.dumps(settings))
    save_file(weights, folder / "model.safetensors")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def distances(llm: Any, reference: Any, texts: list[dict[str, list[int]]]) -> dict[str, float]:
    """The mean absolute error of each position's 20 greatest log-probabilities, in prefill and in decode steps."""
    import torch

    errors: dict[str, list[float]] = {"prefill": [], "decode": []}
    for result in llm.generate(texts, greedy(32, logprobs=20, prompt_logprobs=20), use_tqdm=False):
        tokens = [*result.prompt_token_ids, *result.outputs[0].token_ids]
        with torch.no_grad():
            exact = reference(torch.tensor([tokens])).logits[0].log_softmax(-1)
        for place, found in enumerate([*result.prompt_logprobs[1:], *result.outputs[0].logprobs]):
            phase = "prefill" if place < len(result.prompt_token_ids) else "decode"
            got = torch.tensor([each.logprob for each in found.values()])
            errors[phase].append(float((got - exact[place, list(found)]).abs().mean()))
    return {phase: statistics.fmean(values) for phase, values in errors.items()}


def accuracy(checkpoint: Path, engine: dict[str, Any]) -> dict[str, float]:
    llm = start_engine(checkpoint, **{"max_model_len": 256, "kv_cache_memory_bytes": 2**30} | engine)
    return distances(llm, exact_model(checkpoint), prompts(llm, 64, 96))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("figure", choices=["speed", "accuracy"])
    parser.add_argument("model", type=Path)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--engine", type=json.loads, default={})
    given = parser.parse_args()
    random.seed(0)
    is_speed = given.figure == "speed"
    print(
        json.dumps(speed(given.model, given.layers, given.engine) if is_speed else accuracy(given.model, given.engine))
    )


if __name__ == "__main__":
    main()

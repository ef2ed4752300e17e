"""What the loader costs the host: each call beside torch's own, and the first result in a fresh process.

Usage: python scripts/host_cost.py BUNDLE   (needs torch, a GPU, and the plain bf16 op in the bundle)
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout's quackc, installed or not

CALLS = 200  # between waits for the GPU: far fewer than the launch queue holds, so that no call blocks
ROUNDS = 101


def operands() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    x, w, y = (torch.randn(rows, 64, device="cuda", dtype=torch.bfloat16) for rows in (16, 64, 16))
    return x, w, y


def require_right(x: torch.Tensor, w: torch.Tensor, y: torch.Tensor) -> None:
    torch.testing.assert_close(y.cpu().double(), x.cpu().double() @ w.cpu().double().T, rtol=2**-7, atol=1e-3)


def call_microseconds(bundle: str) -> dict[str, float]:
    import quackc

    lib, (x, w, y) = quackc.load(bundle), operands()
    torch_linear = torch.nn.functional.linear

    def with_out() -> None:
        for _ in range(CALLS):
            lib.linear(x, w, out=y)

    def allocating() -> None:
        for _ in range(CALLS):
            lib.linear(x, w)

    def peer() -> None:
        for _ in range(CALLS):
            torch_linear(x, w)

    rivals: dict[str, Callable[[], None]] = {
        "F.linear(x, w)": peer,
        "lib.linear(x, w, out=y)": with_out,
        "lib.linear(x, w)": allocating,
    }
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(ROUNDS):
        for name, run in rivals.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            run()
            samples[name].append((time.perf_counter() - start) / CALLS * 1e6)
    require_right(x, w, y)
    return {name: statistics.median(seen) for name, seen in samples.items()}


def start_milliseconds(bundle: str) -> dict[str, float]:
    """Only meaningful in a process that has not imported quackc."""
    x, w, y = operands()
    torch.cuda.synchronize()
    start = time.perf_counter()
    import quackc

    imported = time.perf_counter()
    lib = quackc.load(bundle)
    loaded = time.perf_counter()
    lib.linear(x, w, out=y)
    torch.cuda.synchronize()
    end = time.perf_counter()
    require_right(x, w, y)
    seconds = {"import": imported - start, "load": loaded - imported, "first result": end - loaded, "all": end - start}
    return {name: value * 1e3 for name, value in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("--starts", type=int, default=3, help="fresh processes to time (default: 3)")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU, and torch finds none.")
    if arguments.child:
        print(json.dumps(start_milliseconds(arguments.bundle)))
        return

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    costs = call_microseconds(arguments.bundle)
    for name, cost in costs.items():
        print(f"{name:24} {cost:6.2f} us a call  {cost / costs['F.linear(x, w)']:.2f}x", flush=True)
    for _ in range(arguments.starts):
        output = subprocess.check_output([sys.executable, __file__, arguments.bundle, "--child"])
        print("fresh process, ms:", ", ".join(f"{name} {cost:.1f}" for name, cost in json.loads(output).items()))


if __name__ == "__main__":
    main()

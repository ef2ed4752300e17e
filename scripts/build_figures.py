"""Measure the build figures in docs/commands.md. Takes a few minutes, and needs no GPU.

Usage: python scripts/build_figures.py
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from quackc.spec.limits import MOST_BYTES


def gemm_spec(epilogues: int) -> str:
    """Ten variants for each epilogue."""
    definitions = {f"scaled{index}": f"acc * {index + 2}" for index in range(epilogues)}
    tiles = ["64x64", "64x128", "128x64", "128x128", "128x256"]
    entry = {"family": "gemm", "dtype": ["bf16", "f16"], "epilogue": [*definitions], "tile": tiles, "fallback": False}
    return json.dumps({"arch": "sm_90a", "epilogues": definitions, "kernels": [entry]})


def seconds(folder: Path, spec: str, *options: str, status: int = 0, repeats: int = 5) -> float:
    """The median time of a whole `quackc build` process."""
    (folder / "spec.yaml").write_text(spec)
    command = [sys.executable, "-m", "quackc", "build", "spec.yaml", "--cache-dir", "cache", *options]
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        times.append(time.perf_counter() - start)
        if result.returncode != status:
            sys.exit(result.stderr)
    return statistics.median(times)


def main(folder: Path) -> None:
    def report(what: str, spec: str, *options: str, status: int = 0, repeats: int = 5) -> None:
        print(f"| {what} | {seconds(folder, spec, *options, status=status, repeats=repeats):.2f} s |", flush=True)

    aliases = "x-0: &a0 a\n" + "".join(f"x-{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    report("Dry run, 2,000 variants", gemm_spec(200), "--dry-run", "--json")
    report("Dry run, 20,000 variants", gemm_spec(2000), "--dry-run", "--json")
    report("Refusing aliases that double 40 times", aliases, status=2)
    report("Refusing 1 MiB of one-letter values", "[" + "a," * (MOST_BYTES // 2 - 1) + "]", status=2)
    report(f"Cold build, 300 variants, {len(os.sched_getaffinity(0))} workers", gemm_spec(30), repeats=1)
    report("Nothing to do, 300 variants", gemm_spec(30))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))

"""Build QuACK's Hopper GEMM into a library that `quackc bench --peer scripts/quack_peer.py` races.

    python -m venv /tmp/quack && /tmp/quack/bin/pip install quack-kernels==0.6.5 triton
    /tmp/quack/bin/python scripts/quack_build.py

It needs a C++ compiler and a CUDA toolkit (CUDA_HOME), but no GPU. The library links the DSL's own runtime, which
may not be redistributed: it is for measuring here, and must never be committed or shipped.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from quack_peer import CONFIGURATIONS, LIBRARY, Configuration

# One C function for each configuration, around the wrapper that the DSL exports. All have the same signature.
ENTRY = """
#include "{name}.h"
extern "C" int run_{name}(void *left, void *right, void *out, int rows, int columns, int depth, int64_t pitch,
                          int clusters, cudaStream_t stream) {{
    static {name}_Kernel_Module_t loaded;
    if (loaded.module == nullptr) {name}_Kernel_Module_Load(&loaded);
    {name}_Tensor_left_t lhs{{left, {{1, rows, depth}}, {{int64_t{{rows}} * depth, depth}}}};
    {name}_Tensor_right_t rhs{{right, {{1, columns, depth}}, {{int64_t{{columns}} * depth, depth}}}};
    {name}_Tensor_out_t product{{out, {{1, rows, columns}}, {{int64_t{{rows}} * columns, pitch}}}};
    return cute_dsl_{name}_wrapper(&loaded, &lhs, &rhs, &product, clusters, stream);
}}
"""


def export(configuration: Configuration, folder: Path) -> None:
    """Write the configuration's header and object file."""
    from cuda.bindings.driver import CUstream
    from cutlass import BFloat16, Float32, Int32, cute
    from quack.gemm_default_epi import GemmDefaultSm90
    from quack.tile_scheduler import TileSchedulerOptions

    gemm = GemmDefaultSm90(
        Float32, BFloat16, configuration.tile, (*configuration.cluster, 1), pingpong=configuration.pingpong
    )

    @cute.jit  # type: ignore[untyped-decorator]
    def multiply(left: cute.Tensor, right: cute.Tensor, out: cute.Tensor, clusters: Int32, stream: CUstream):  # type: ignore[no-untyped-def]
        gemm(left, right, out, None, gemm.EpilogueArguments(), TileSchedulerOptions(clusters), None, stream)

    def stack(transposed: bool = False) -> Any:
        batch, pitch = (cute.sym_int64(divisibility=8) for _ in range(2))
        shape = cute.sym_int(), cute.sym_int(), cute.sym_int()
        strides = (batch, 1, pitch) if transposed else (batch, pitch, 1)
        return cute.runtime.make_fake_tensor(BFloat16, shape, stride=strides, assumed_align=16)

    symbols = stack(), stack(), stack(configuration.swapped), Int32(1), cute.runtime.make_fake_stream()
    compiled = cute.compile(multiply, *symbols, options="--gpu-arch sm_90a")
    compiled.export_to_c(str(folder), configuration.name, configuration.name)


def link(folder: Path) -> None:
    """With a private CUDA runtime, so that the GPU's machine needs only a driver."""
    import cutlass

    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    dsl_runtime = min(Path(cutlass.__file__).parents[2].glob("*/lib/libcuda_dialect_runtime_static.a"))
    source = folder / "entries.cc"
    source.write_text("".join(ENTRY.format(name=each.name) for each in CONFIGURATIONS))
    inputs = [source, *sorted(folder.glob("*.o")), dsl_runtime, toolkit / "lib64/libcudart_static.a"]
    flags = ["-O2", "-shared", "-fPIC", "-s", "-Wl,--exclude-libs,ALL", f"-I{toolkit / 'include'}"]
    LIBRARY.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["c++", *flags, *inputs, "-ldl", "-lpthread", "-lrt", "-o", LIBRARY], check=True)


def main() -> None:
    os.environ |= {"QUACK_ARCH": "90", "CUTE_DSL_ARCH": "sm_90a"}  # read at import, in place of asking a GPU
    with tempfile.TemporaryDirectory() as folder:
        for done, configuration in enumerate(CONFIGURATIONS, 1):
            print(f"[{done}/{len(CONFIGURATIONS)}] {configuration.name}", file=sys.stderr)
            export(configuration, Path(folder))
        link(Path(folder))
    print(LIBRARY)


if __name__ == "__main__":
    main()

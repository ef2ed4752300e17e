"""Builds the launcher's extension. The rest of the packaging is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("quackc/runtime/csrc")


def cuda_include() -> str:
    for entry in sys.path:
        folder = Path(entry, "nvidia", "cuda_runtime", "include")
        if (folder / "cuda.h").is_file():
            return str(folder)
    sys.exit("cuda.h was not found. It comes with a build requirement: pip install nvidia-cuda-runtime-cu12")


setup(
    ext_modules=[
        Extension(
            "quackc.runtime._launcher",
            sources=sorted(map(str, SOURCES.rglob("*.c"))),
            depends=sorted(map(str, SOURCES.rglob("*.h"))),
            define_macros=[("Py_LIMITED_API", "0x030A0000")],
            py_limited_api=True,
            include_dirs=[cuda_include()],
            libraries=["dl"],
            extra_compile_args=["-std=c11", "-O2", "-g0", "-Wall", "-Wextra", "-fvisibility=hidden"],
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)

"""Real compiles, read back as machine code: a kernel can be right and still not use the hardware."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.project import Project

NVDISASM = next((path for entry in sys.path for path in Path(entry).glob("nvidia/*/bin/nvdisasm")), None)
pytestmark = pytest.mark.skipif(not NVDISASM, reason="needs nvidia-cuda-nvdisasm")

TMA = "HGMMA UTMALDG UTMASTG STSM"
# By epilogue, which tells the variants apart: the entry, what its code has, and what it lacks besides spills.
KERNELS = {
    "none": ("tile: 128x256, cluster: 2x1", f"{TMA} USETMAXREG MULTICAST", "HMMA"),
    "linear_combination": ("tile: 128x128, schedule: pingpong", f"{TMA} USETMAXREG", "HMMA MULTICAST"),
    "swiglu": ("tile: 16x128, swap_ab: true, split_k: 2", f"{TMA} EX2", "HMMA TANH"),
    "relu": ("tile: 64x64, varlen: m, gather: true, add_to_output: true", "HGMMA LDGSTS UTMALDG UTMAREDG", "UTMASTG"),
    "bias": ("schedule: general", "HMMA LDSM LDGSTS", "HGMMA UTMALDG UTMASTG"),
}


@pytest.fixture(scope="module")
def cubins(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("sass"))
    entries = (
        f"- {{family: gemm, dtype: bf16, epilogue: {epilogue}, {options}, fallback: false}}\n"
        for epilogue, (options, _, _) in KERNELS.items()
    )
    project.spec.write_text("arch: sm_90a\nkernels:\n" + "".join(entries))
    project.build("-j", 2)
    epilogues = {op["id"]: op["options"]["epilogue"] for op in project.manifest["ops"]}
    return {epilogues[variant["op"]]: project.bundle / variant["cubin"] for variant in project.manifest["variants"]}


@pytest.mark.parametrize("epilogue", KERNELS)
def test_a_kernel_uses_the_instructions_that_it_is_meant_to_and_never_spills(cubins, epilogue):
    _, has, lacks = KERNELS[epilogue]
    listing = subprocess.run([NVDISASM, "-c", cubins[epilogue]], capture_output=True, text=True, check=True).stdout
    opcodes = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)", listing)
    words = {word for opcode in opcodes for word in opcode.split(".")}
    assert set(has.split()) - words == set()
    assert {"STL", "LDL", *lacks.split()} & words == set()

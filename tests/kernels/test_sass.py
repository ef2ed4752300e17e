"""Real compiles, read back as machine code: a kernel can be right and still not use the hardware."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from quackc.build.cubin import read_kernel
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
    "tanh": ("tile: 64x64, cluster: 2x1, persistence: dynamic", f"{TMA} ATOMG STAS", "HMMA"),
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
    words = words_of(cubins[epilogue])
    assert set(has.split()) - words == set()
    assert {"STL", "LDL", *lacks.split()} & words == set()


def test_a_work_index_has_arrived_before_another_cta_is_told_that_its_slot_is_free(cubins):
    reads = re.findall(r" LDS (R\d+), \[.*?;(.*?)SYNCS\.ARRIVE", listing_of(cubins["tanh"]), re.DOTALL)
    assert len(reads) == 2  # the producer's and the consumers'
    assert all(re.search(rf", {register}\b", between) for register, between in reads)


@pytest.mark.parametrize("tile", ["tile: 128x256", "tile: 128x192, stages: 4"])
def test_promoted_mmas_are_awaited_in_fours_and_nothing_slow_lies_in_their_loop(tmp_path, tile):
    project = Project(tmp_path)
    entry = f"dtype: e4m3, scaling: block, {tile}, cluster: 2x1, persistence: balanced, fallback: false"
    project.spec.write_text(f"arch: sm_90a\nkernels: [{{family: gemm, {entry}}}]")
    project.build()
    listing = listing_of(project.bundle / project.manifest["variants"][0]["cubin"])
    before, loop, after = re.fullmatch(r"(.*?)( QGMMA.*QGMMA.*?;)(.*)", listing, re.DOTALL).groups()
    assert loop.count("QGMMA") == 4 * len(re.findall(r"QGMMA[^;]*gsb0", loop))
    assert not re.search("BRA|S2UR|TRYWAIT", loop)
    assert "MUFU.RCP" not in after  # the next tile comes ready located
    assert "LDGSTS.E.BYPASS.128" in before  # scales in vectors


@pytest.mark.parametrize(
    "entry",
    [
        "scaling: block, epilogue: dswiglu, add_to_output: true, tile: 128x208, stages: 4",
        "scaling: row, epilogue: linear_combination, rounding: stochastic, tile: 128x256, stages: 3, "
        "persistence: balanced",
    ],
)
def test_promoted_tiles_with_no_register_to_spare_do_not_spill(tmp_path, entry):
    project = Project(tmp_path)
    project.spec.write_text(
        f"arch: sm_90a\nkernels: [{{family: gemm, dtype: e4m3, {entry}, cluster: 1x2, fallback: false}}]"
    )
    project.build()
    assert {"STL", "LDL"} & words_of(project.bundle / project.manifest["variants"][0]["cubin"]) == set()


def listing_of(cubin):
    return subprocess.run([NVDISASM, "-c", cubin], capture_output=True, text=True, check=True).stdout


def words_of(cubin):
    listing = listing_of(cubin)
    opcodes = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)", listing)
    return {word for opcode in opcodes for word in (opcode, *opcode.split("."))}


# ACQBULK is the wait for the previous kernel. ABS is a call into the driver, by which SM120 emulates cluster forms.
SPECIALISED = "LDSM UTMALDG UTMASTG STSM ACQBULK"


@pytest.mark.parametrize(
    ("arch", "entry", "has", "lacks"),
    [
        (
            "sm_80",
            "dtype: bf16, tile: 128x128, epilogue: linear_combination",
            "HMMA LDSM LDGSTS STG.E.128",
            "STG.E.U16",
        ),
        ("sm_80", "dtype: f16, schedule: general, tile: 64x64", "HMMA LDSM LDGSTS STG.E.U16", ""),
        ("sm_89", "dtype: e4m3, scaling: block, tile: 16x32, swap_ab: true, split_k: 4", "QMMA LDGSTS", "HMMA ATOMG"),
        ("sm_120a", "dtype: e4m3, tile: 128x128, persistence: dynamic", f"QMMA USETMAXREG {SPECIALISED}", "HMMA ABS"),
        ("sm_100a", "dtype: bf16, tile: 64x64, varlen: m, gather: true", f"HMMA LDGSTS {SPECIALISED}", "UTCHMMA"),
    ],
)
def test_the_mma_sync_kernels_compile_for_their_own_arch_and_for_its_stand_in(tmp_path, arch, entry, has, lacks):
    project = Project(tmp_path)
    project.spec.write_text(f"arch: {arch}\nkernels: [{{family: gemm, {entry}, fallback: false}}]")
    project.build("--stand-in", "sm_90a", "-o", "stand-in", "-j", 2)
    project.build()
    (variant,) = project.manifest["variants"]
    cubin = project.bundle / variant["cubin"]
    assert read_kernel(cubin.read_bytes()).arch == variant["arch"] == arch
    words = words_of(cubin)
    assert set(has.split()) - words == set()
    assert {"STL", "LDL", "MULTICAST", *lacks.split()} & words == set()

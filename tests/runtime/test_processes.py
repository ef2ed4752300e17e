"""The loader in a process of its own, where it finds the fake driver under the real one's name."""

import ast
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from quackc.model.manifest import read_manifest
from quackc.model.tuning import write_table
from tests.runtime.fakes import bundles
from tests.runtime.fakes.driver import PATH

ROOT = Path(__file__).parents[2]
PRELUDE = """
import os, sys
import quackc
from tests.runtime.fakes.driver import DRIVER
from tests.runtime.fakes.tensors import Tensor
DRIVER.reset()
"""


@pytest.fixture
def run(tmp_path):
    bundles.write(tmp_path / "bundle", bundles.gemm_manifest("dtype: bf16, epilogue: [none, bias]"))

    def run(program, prelude=PRELUDE, **variables):
        sanitizers = {name: value for name, value in os.environ.items() if name == "LD_PRELOAD" or "SAN_" in name}
        environment = {"LD_LIBRARY_PATH": str(PATH.parent), "PYTHONPATH": str(ROOT), **sanitizers, **variables}
        command = [sys.executable, "-B", "-c", prelude + textwrap.dedent(program)]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


def test_loading_imports_only_the_standard_library_and_opens_no_driver(run):
    program = """
        import sys
        before = set(sys.modules)
        import quackc
        quackc.load("bundle")
        added = {name.partition(".")[0] for name in sys.modules.keys() - before}
        print(added - sys.stdlib_module_names, "dataclasses" in added, "libcuda" in open("/proc/self/maps").read())
    """
    assert run(program, prelude="") == "{'quackc'} False False"


def test_a_child_forked_after_loading_can_call(run):
    program = """
        lib = quackc.load("bundle")
        if os.fork() == 0:
            lib.linear(Tensor(8, 64), Tensor(32, 64))
            os._exit(DRIVER.launch_count)
        print(os.waitstatus_to_exitcode(os.wait()[1]), DRIVER.calls)
    """
    assert run(program) == "1 0"


def test_a_child_forked_after_a_call_is_told_why_it_cannot(run):
    program = """
        lib = quackc.load("bundle")
        lib.linear(Tensor(8, 64), Tensor(32, 64))
        if os.fork() == 0:
            try:
                lib.linear(Tensor(8, 64), Tensor(32, 64))
            except quackc.QuackcError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert "forked" in run(program)


def test_a_locked_down_pod_needs_no_home_no_program_and_no_writing(run):
    program = """
        def audit(event, arguments):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
            if writes or event.startswith(("socket.", "subprocess.", "os.mkdir", "os.system", "os.exec")):
                raise RuntimeError(event, arguments)

        sys.addaudithook(audit)
        lib = quackc.load("bundle")
        os.chdir("/")
        lib.preload()
        print(lib.linear(Tensor(8, 64), Tensor(32, 64)).shape, DRIVER.launch_count)
    """
    assert run(program) == "(8, 32) 1"


def test_every_rank_chooses_alike_whatever_it_called_before(run, tmp_path):
    op, variants = "gemm_bf16_kkn_none", read_manifest(tmp_path / "bundle")["variants"]
    general = next(entry["id"] for entry in variants if entry["op"] == op and "general" in entry["id"])
    write_table(tmp_path / "table.json", [bundles.winner(general, op, n=4096, k=4096, m=[3, 8])])
    program = """
        lib = quackc.load("bundle", tuning="table.json")
        rows = {str(2**power + odd) for power in range(15) for odd in (0, 1)}
        print(sorted((m, lib.explain("linear", Tensor(int(m), 4096), Tensor(4096, 4096)).variant) for m in rows))
    """
    (choices,) = {run(program, PYTHONHASHSEED=str(rank)) for rank in range(8)}
    assert [m for m, variant in ast.literal_eval(choices) if variant == general] == ["3", "4", "5", "8"]

"""Checks that need no torch: each variant does what its id says."""

import os
import signal
import time

from quackc.measure.gpu import Gpu
from quackc.measure.verdicts import Failure, Step
from quackc.model.errors import QuackcError


def variant(name, op="op", arch="sm_90a"):
    return {"id": name, "op": op, "arch": arch, "sha256": f"hash of {name}", "recipe": {}}


class Scripted:
    gpu = Gpu("Stand-in", "1.0", (9, 0), 1)

    def __init__(self, *_):
        pass

    def prepare(self, variant):
        if variant["op"] == "unprepared":
            raise MemoryError("out of memory")

    def check(self, variant):
        name = variant["id"]
        yield Step("first case")
        if "wrong" in name:
            yield Failure("first case", "out[0, 0] is 1, expected 2")
        if "pid" in name:
            yield Failure("first case", str(os.getpid()))
        yield Step("second case")
        if "hang" in name:
            time.sleep(600)
        if "crash" in name:
            os.kill(os.getpid(), signal.SIGKILL)
        if "fault" in name:
            raise RuntimeError("CUDA error: an illegal memory access was encountered\nand some advice")


def no_gpu(*_):
    raise QuackcError("This command needs an NVIDIA GPU")

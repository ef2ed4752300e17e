"""The GPU that measurements run on."""

import ctypes
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quackc.model.errors import QuackcError
from quackc.model.targets import TARGETS


@dataclass(frozen=True)
class Gpu:
    name: str
    driver: str
    capability: tuple[int, int]
    processors: int
    device: str = "cuda"  # as torch names it

    def runs(self, variant: Mapping[str, Any]) -> bool:
        target = TARGETS.get(variant["arch"])
        return target is not None and target.capability == self.capability


def find_gpu(least_driver: Mapping[str, Any]) -> Gpu:
    """Torch's current device, which CUDA_VISIBLE_DEVICES chooses."""
    try:
        import torch
    except ImportError as error:
        raise QuackcError(f"This command needs torch ({error}). Run `pip install torch`.") from None
    if not torch.cuda.is_available():
        why = "finds none" if torch.version.cuda else "was built without CUDA"
        raise QuackcError(f"This command needs an NVIDIA GPU, and torch {torch.__version__} {why}.")
    cuda = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(cuda))
    driver = _driver_release() or f"CUDA {cuda.value // 1000}.{cuda.value % 1000 // 10}"
    if cuda.value < least_driver["cuda"]:
        raise QuackcError(f"The bundle needs driver {least_driver['version']} or later, and this one is {driver}.")
    facts = torch.cuda.get_device_properties(torch.cuda.current_device())
    return Gpu(facts.name, driver, (facts.major, facts.minor), facts.multi_processor_count)


def _driver_release() -> str | None:
    try:
        found = re.search(r"\b\d{3}\.\d+(\.\d+)?", Path("/proc/driver/nvidia/version").read_text())
    except OSError:
        return None
    return found[0] if found else None

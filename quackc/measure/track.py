"""Where and how a benchmark's races are run, and the limit that they are set against."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from quackc.measure.shapes import Shape
from quackc.measure.timing import Call, Clock, Timing, race
from quackc.measure.workload import MOST_COPIES, ROTATION_BYTES, Workload
from quackc.model.signature import Op

# What an H100 SXM reaches at best, each microsecond.
PEAK_FLOPS = 800e6
PEAK_BYTES = 3.0e6
CHAIN_MICROSECONDS = 2000


@dataclass(frozen=True)
class Track:
    device: str = "cuda"
    clock: Clock | None = None
    rotation_bytes: int = ROTATION_BYTES

    def workload(self, shape: Shape) -> Workload:
        return Workload(shape, torch.device(self.device), self.rotation_bytes)

    def race(
        self, rivals: Mapping[str, Call], workload: Workload, rounds: int, microseconds: float = CHAIN_MICROSECONDS
    ) -> dict[str, Timing]:
        """Each chain goes round the weights a whole number of times, and takes at least this long."""
        m, n, k = workload.shape[:3]
        lap = workload.copies * max(2 * m * n * k / PEAK_FLOPS, 2 * n * k / PEAK_BYTES)
        laps = min(math.ceil(microseconds / lap), MOST_COPIES // workload.copies)
        return race(rivals, laps * workload.copies, rounds, self.clock)


def limit(op: Op, workload: Workload) -> float:
    """Microseconds for the arithmetic or for moving each tensor once, whichever is more."""
    operands = workload.operands(op)
    once = {**operands, "b": operands["b"][0]}
    moved = sum(once[tensor.name].nbytes * (1 + (tensor.role == "update")) for tensor in op.tensors)
    return float(max(2 * math.prod(workload.shape[:3]) / PEAK_FLOPS, moved / PEAK_BYTES))

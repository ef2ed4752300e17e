"""The parent's side of a check: hand variants to children, and outlive those that hang or crash."""

import multiprocessing
import signal
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any

from quackc.measure.child import Broken, Checks, Done, serve
from quackc.measure.gpu import Gpu
from quackc.measure.verdicts import Failure, Step, Timed, Verdict
from quackc.model.errors import QuackcError

SETUP_SECONDS = 300.0  # for starting torch or making an op's cases, neither of which is a variant's doing
EXIT_SECONDS = 10.0

Variant = dict[str, Any]


class Child:
    """A process that does one job at a time on the GPU, and what it has told of the present one."""

    def __init__(self, start: Callable[[], Checks]) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=serve, args=(far_end, start), daemon=True)
        self.process.start()
        far_end.close()
        self.gpu: Gpu | None = None
        self.steps: list[str] = []
        self.failures: list[Failure] = []
        self.timings: dict[str, float] = {}
        self.deadline = time.monotonic() + SETUP_SECONDS

    def give(self, job: object) -> None:
        self.steps, self.failures, self.timings = [], [], {}
        self.deadline = time.monotonic() + SETUP_SECONDS
        self.pipe.send(job)

    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    def receive(self, timeout: float) -> Gpu | Done | Broken | None:
        """Take in what has come, up to the first message that the supervisor must act on."""
        try:
            while self.pipe.poll():
                message: Gpu | Done | Broken | Step | Failure | Timed = self.pipe.recv()
                if isinstance(message, Step):
                    if not self.steps:
                        self.deadline = time.monotonic() + timeout
                    self.steps.append(message.case)
                elif isinstance(message, Failure):
                    self.failures.append(message)
                elif isinstance(message, Timed):
                    self.timings[message.case] = message.microseconds
                else:
                    return message
        except (EOFError, ConnectionError):
            self.process.join(EXIT_SECONDS)
            code = self.process.exitcode or 0
            return Broken(f"the process died ({signal.strsignal(-code) if code < 0 else f'exit status {code}'})")
        if time.monotonic() > self.deadline:
            return Broken(f"hung: no result within {timeout if self.steps else SETUP_SECONDS:g} s")
        return None

    def stop(self, patience: float = 0) -> None:
        self.pipe.close()
        self.process.join(patience)
        self.process.kill()
        self.process.join(EXIT_SECONDS)


class _Child(Child):
    def __init__(self, start: Callable[[], Checks], queue: deque[Variant]) -> None:
        super().__init__(start)
        self.queue = queue  # variants of one op, which share their cases
        self.variant: Variant | None = None

    def verdict(self, ending: Done | Broken) -> Verdict:
        if self.variant is None or self.gpu is None:  # it could not even start, and neither would another
            assert isinstance(ending, Broken)
            raise QuackcError(ending.reason)
        if isinstance(ending, Broken):
            if not self.steps:
                return Verdict(self.variant, "unchecked", self.gpu, reason=f"making its cases failed: {ending.reason}")
            self.failures.append(Failure(self.steps[-1], ending.reason))
        failures = tuple(self.failures)
        return Verdict(self.variant, "failed" if failures else "passed", self.gpu, len(self.steps), failures)


def check_all(
    start: Callable[[], Checks], variants: Sequence[Variant], jobs: int, timeout: float, most_crashes: int
) -> Generator[Verdict, None, None]:
    """One verdict for each variant, as they come. `start` is called in each child, so it must pickle."""
    by_op: dict[str, deque[Variant]] = {}
    for variant in variants:
        by_op.setdefault(variant["op"], deque()).append(variant)
    queues = deque(by_op.values())
    children: list[_Child] = []
    idle: list[_Child] = []
    crashes = 0
    try:
        while queues or children:
            while queues and len(children) < jobs:
                children.append(_Child(start, queues.popleft()))
            wait([child.pipe for child in children], min(child.seconds_left() for child in children))
            for child in list(children):
                message = child.receive(timeout)
                if message is None:
                    continue
                if isinstance(message, Gpu):
                    child.gpu = message
                else:
                    yield child.verdict(message)
                crashes += isinstance(message, Broken)
                if crashes >= most_crashes and child.gpu:
                    yield from _abandon([child.queue, *queues], child.gpu, crashes)
                    queues.clear()
                if isinstance(message, Broken):
                    child.stop()
                    children.remove(child)
                    queues.extendleft([child.queue] if child.queue else [])
                elif not (yield from _give_next(child, queues)):
                    child.pipe.close()
                    children.remove(child)
                    idle.append(child)
    finally:
        for child in children:
            child.stop()
        for child in idle:
            child.stop(EXIT_SECONDS)  # a memory checker reports as the process ends


def _give_next(child: _Child, queues: deque[deque[Variant]]) -> Generator[Verdict, None, bool]:
    """Skip what the child's GPU cannot run. Returns whether there was work for it."""
    assert child.gpu
    while child.queue or queues:
        child.queue = child.queue or queues.popleft()
        variant = child.queue.popleft()
        if child.gpu.runs(variant):
            child.variant = variant
            child.give(variant)
            return True
        yield Verdict(variant, "skipped", child.gpu, reason=f"{variant['arch']} does not run on {child.gpu.name}")
    return False


def _abandon(queues: Sequence[deque[Variant]], gpu: Gpu, crashes: int) -> Iterator[Verdict]:
    for queue in queues:
        while queue:
            yield Verdict(queue.popleft(), "unchecked", gpu, reason=f"gave up after {crashes} hung or crashed")

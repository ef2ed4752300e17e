"""Graphs, streams, threads, forks, and kernels that start before their predecessor ends."""

import functools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch
from exactly import DEVICE, assert_exact, assert_exact_linear, nans, normal, product, trits

import quackc

pytestmark = pytest.mark.gpu

# The features bundle's plain op hands out its tiles from a counter in a workspace.
both_schedulers = pytest.mark.parametrize("name", ["gemm", "features"], ids=["static", "dynamic"])

FORK = """
import os, sys
import quackc, torch

lib = quackc.load(sys.argv[1])
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
x, w = (torch.randint(-1, 2, (rows, 72)).bfloat16() for rows in (33, 136))
torch.set_num_threads(1)
print("exact" if torch.equal(lib.linear(x.cuda(), w.cuda()).cpu().float(), x.float() @ w.float().T) else "wrong")
"""


def rotation():
    """Dense, and orthogonal even in bf16, so that a long chain of products neither dies out nor overflows."""
    hadamard = functools.reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 10) / 32
    return (hadamard * (torch.randint(2, (1024,)) * 2 - 1)).bfloat16().to(DEVICE)


def chain(step, buffers, length, wait=False):
    """Each step reads what the last one wrote, and overwrites what that one read."""
    for number in range(length):
        step(buffers[number % 2], buffers[1 - number % 2])
        if wait:
            torch.cuda.synchronize()
    return buffers[length % 2]


def serial_result(step, start, length):
    result = chain(step, [start.clone(), nans(*start.shape)], length, wait=True)
    assert 0.5 < result.float().std() < 2
    return result


@both_schedulers
def test_a_first_call_may_come_during_capture(bundle, name):
    fresh, graph = quackc.load(bundle(name)), torch.cuda.CUDAGraph()
    x, w = trits(2100, 136), trits(2568, 136)
    with torch.cuda.graph(graph):
        out = fresh.linear(x, w)
    assert_exact_linear(fresh, trits(4096, 512), trits(4096, 512))
    for _ in range(2):
        out.fill_(torch.nan)
        graph.replay()
        assert_exact(out, product(x, w))


@both_schedulers
def test_two_threads_on_two_streams(library, name):
    lib, w, starts = library(name), rotation(), [normal(2200, 1024), normal(300, 1024)]
    together = threading.Barrier(2, timeout=60)

    def step(x, out):
        lib.linear(x, w, out=out)

    def run(buffers):
        with torch.cuda.stream(torch.cuda.Stream()):
            together.wait()
            return chain(step, buffers, 1000)

    expected = [serial_result(step, start, 1000) for start in starts]
    buffers = [[start, nans(*start.shape)] for start in starts]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(run, buffers))
    torch.cuda.synchronize()
    for got, reference in zip(results, expected, strict=True):
        assert_exact(got, reference)


@both_schedulers
@pytest.mark.parametrize("rows", [16, 1024])
@pytest.mark.parametrize("passed_on", ["x", "x, with constant weights", "w"])
def test_dependent_calls_equal_a_chain_with_waits(library, name, rows, passed_on):
    lib, fixed = library(name), rotation()

    def step(source, out):
        if passed_on == "w":  # the weights are what the call before has only just written
            lib.linear(fixed, source.view(-1, 1024), out=out.view(1024, -1))
        else:
            lib.linear(source, fixed, out=out, constant_weights=passed_on != "x")

    start = normal(rows, 1024)
    expected = serial_result(step, start, 200)
    assert_exact(chain(step, [start.clone(), nans(rows, 1024)], 200), expected)

    buffers, graph = [start, nans(rows, 1024)], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(step, buffers, 200)
    graph.replay()
    assert_exact(result, expected)


def test_a_new_thread_with_no_context_may_make_the_first_call(bundle):
    fresh, x, w, out = quackc.load(bundle("gemm")), trits(33, 72), trits(136, 72), nans(33, 136)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(fresh.linear, x, w, out=out).result()
    assert_exact(out, product(x, w))


def test_a_child_may_call_what_was_loaded_before_the_fork(bundle):
    command = [sys.executable, "-c", FORK, bundle("gemm")]
    done = subprocess.run(command, cwd=Path(quackc.__file__).parents[1], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "exact\n"), done.stderr

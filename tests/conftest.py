import functools
import importlib.util

import pytest

from tests.project import Project


@functools.cache
def why_no_gpu():
    if importlib.util.find_spec("torch") is None:
        return "needs torch, which is not installed"
    import torch

    return None if torch.cuda.is_available() else "needs an NVIDIA GPU, and torch finds none"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and why_no_gpu():
            item.add_marker(pytest.mark.skip(reason=why_no_gpu()))


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """A small spec, really compiled. Tests that change it take `project` instead."""
    project = Project(tmp_path_factory.mktemp("built"))
    project.build("-j", 2)
    return project


@pytest.fixture
def project(built, tmp_path):
    return built.copy(tmp_path / "project")

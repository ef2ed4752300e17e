import itertools
from contextlib import contextmanager

import pytest

from quackc import QuackcError
from quackc.runtime import Library
from tests.runtime.fakes import bundles, tensors
from tests.runtime.fakes.driver import DRIVER, PATH


@pytest.fixture(autouse=True)
def driver():
    DRIVER.reset()
    tensors.set_stream(0)
    tensors.allocated.clear()
    return DRIVER


@pytest.fixture
def load(tmp_path):
    """Writes a manifest's bundle and loads it on the fake driver. `library.passed()` gives the last parameters."""
    folders = (tmp_path / f"bundle{index}" for index in itertools.count())

    def load(manifest, **options):
        folder = bundles.write(next(folders), manifest)
        library = Library(folder, **{"driver": str(PATH)} | options)
        recipes = {entry["id"]: entry["recipe"] for entry in manifest["variants"]}
        library.folder = folder
        library.passed = lambda: DRIVER.last.parameters(recipes[DRIVER.last.kernel])
        return library

    return load


@pytest.fixture
def gemms(load):
    return lambda *kernels, **options: load(bundles.gemm_manifest(*kernels), **options)


@pytest.fixture
def toy(load):
    return lambda ops, variants, **options: load(bundles.manifest(ops, variants), **options)


@pytest.fixture
def dense(gemms):
    return gemms("dtype: [bf16, f16], epilogue: [none, bias, linear_combination, swiglu], tile: [128x128, 128x256]")


@pytest.fixture
def refused(driver):
    """The block must raise an error that has all these phrases, launch nothing, and leave the context as it was."""

    @contextmanager
    def refused(*phrases):
        before = driver.launch_count, driver.current
        with pytest.raises(QuackcError) as caught:
            yield
        assert [phrase for phrase in phrases if phrase not in str(caught.value)] == [], str(caught.value)
        assert (driver.launch_count, driver.current) == before

    return refused

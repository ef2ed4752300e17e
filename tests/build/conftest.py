import pytest

from quackc.families import FAMILIES
from quackc.spec import load_spec


@pytest.fixture(scope="session")
def variant(built):
    """The tuned variant of the small spec."""
    (tuned,) = [variant for variant in load_spec(built.spec, FAMILIES).variants if variant.schedule["tile"] == (64, 64)]
    return tuned


@pytest.fixture(scope="session")
def cubin(built, variant):
    (entry,) = [entry for entry in built.manifest["variants"] if entry["id"] == variant.id]
    return (built.bundle / entry["cubin"]).read_bytes()

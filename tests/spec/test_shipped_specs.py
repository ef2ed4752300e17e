import pytest

from quackc.families import FAMILIES
from quackc.spec import load_spec
from tests.project import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("kernel_specs/*.yaml")), ids=lambda path: path.name)
def test_a_shipped_spec_expands_under_its_own_name(path):
    assert load_spec(path, FAMILIES).name == path.stem

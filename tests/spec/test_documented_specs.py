import re

import pytest

from quackc.families import FAMILIES
from quackc.spec import load_spec
from tests.project import ROOT

BLOCKS = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "spec.md").read_text(), re.S)


@pytest.mark.parametrize("example", [block for block in BLOCKS if "kernels:" in block], ids=lambda block: block[:12])
def test_an_example_in_the_manual_expands(specs, example):
    assert specs.ids(example)


@pytest.mark.parametrize("path", sorted(ROOT.glob("kernel_specs/*.yaml")), ids=lambda path: path.name)
def test_a_shipped_spec_expands_under_its_own_name(path):
    assert load_spec(path, FAMILIES).name == path.stem

import textwrap

import pytest
from toy_family import Toy

from quackc.families import FAMILIES
from quackc.spec import SpecError, load_spec


class Specs:
    def __init__(self, folder):
        self.path = folder / "spec.yaml"
        self.toy = Toy()

    def load(self, content):
        self.path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return load_spec(self.path, {"toy": self.toy, **FAMILIES})

    def ids(self, content):
        return [variant.id for variant in self.load(content).variants]

    def errors(self, content):
        """Each as `line: message`, having checked that it names the file."""
        with pytest.raises(SpecError) as caught:
            self.load(content)
        lines = str(caught.value).splitlines()
        assert all(line.startswith(f"{self.path}:") for line in lines)
        return [line.removeprefix(f"{self.path}:") for line in lines]

    @staticmethod
    def entry(*lines):
        """A spec of one toy entry, whose given lines start on line 4."""
        return "arch: sm_90a\nkernels:\n  - family: toy\n" + "".join(f"    {line}\n" for line in lines)


@pytest.fixture(scope="module")
def specs(tmp_path_factory):
    return Specs(tmp_path_factory.mktemp("specs"))

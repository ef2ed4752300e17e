import json

import pytest

from quackc.families import FAMILIES
from quackc.spec import SpecError, load_spec


@pytest.fixture
def errors(tmp_path):
    """A spec's errors from the real loader, each as `line: message`."""

    def errors(text):
        path = tmp_path / "spec.yaml"
        path.write_text(text)
        with pytest.raises(SpecError) as caught:
            load_spec(path, FAMILIES)
        lines = str(caught.value).splitlines()
        assert all(line.startswith(f"{path}:") for line in lines)
        return [line.removeprefix(f"{path}:") for line in lines]

    return errors


@pytest.fixture
def epilogue_error(errors):
    """The one error of a spec whose epilogue stands on line 3, or whose outputs stand on the lines after it."""

    def error(definition, name="own"):
        if isinstance(definition, str):
            text = json.dumps(definition)
        else:
            text = "".join(f"\n    {output}: {json.dumps(value)}" for output, value in definition.items())
        (found,) = errors(f"arch: sm_90a\nepilogues:\n  {name}: {text}\nkernels:\n- {{family: gemm, dtype: bf16}}\n")
        return found

    return error

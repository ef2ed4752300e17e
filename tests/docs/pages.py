"""The examples in the manual. `python -m tests.docs.pages` builds the bundles that they need on a GPU."""

import re
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from tests.project import ROOT

PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
SHIPPED = {path.stem: path for path in ROOT.glob("kernel_specs/*.yaml")}


def blocks(page, language):
    """Each after as many blank lines as make its line numbers the page's."""
    text = page.read_text()
    found = re.finditer(rf"^ *```{language}\n(.*?)^ *```", text, re.S | re.M)
    return ["\n" * text.count("\n", 0, each.start(1)) + textwrap.dedent(each[1]) for each in found]


def specs_used(page, folder):
    """By name, the spec of each bundle that the page's Python mentions: a shipped one, or one on the page."""
    names = set(re.findall(r"artifacts/(\w+)", "".join(blocks(page, "python"))))
    specs = {name: SHIPPED[name] for name in names & SHIPPED.keys()}
    for name in names - SHIPPED.keys():
        (text,) = (block for block in blocks(page, "yaml") if f"\nname: {name}\n" in block)
        specs[name] = folder / f"{name}.yaml"
        specs[name].write_text(text)
    return specs


def real_bundle(name, spec):
    """One that is there is used as it is, so that the GPU's machine needs no compiler."""
    path = ROOT / "artifacts" / ("" if name in SHIPPED else "examples") / name
    if not (path / "manifest.json").exists():
        subprocess.run([sys.executable, "-m", "quackc", "build", spec, "-o", path], cwd=ROOT, check=True)
    return path


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for page in PAGES:
            for name, spec in specs_used(page, Path(scratch)).items():
                real_bundle(name, spec)

import os
import shutil
import subprocess
import sys
import zipfile

from tests.project import ROOT, Project, contents


def test_a_wheel_made_from_the_sdist_holds_all_that_a_build_needs(built, tmp_path):
    source = tmp_path / "source"
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "*.so", "*.egg-info", "artifacts", "dist")
    shutil.copytree(ROOT, source, symlinks=True, ignore=leftovers)
    shutil.rmtree(source / "build", ignore_errors=True)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=source, check=True)
    (wheel,) = source.glob("dist/*-abi3-*.whl")

    site = tmp_path / "site"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"quackc"}
    assert {path.relative_to(site) for path in site.rglob("*.py")} == {
        path.relative_to(source) for path in source.glob("quackc/**/*.py")
    }
    assert len(list(site.glob("quackc/runtime/*.abi3.so"))) == 1

    user = Project(tmp_path / "user")
    user.env["PYTHONPATH"] = os.fspath(site)
    user.run("init")
    assert contents(user.folder / "specs") == contents(ROOT / "kernel_specs")
    user.build(prelude=f"import quackc; assert quackc.__file__.startswith({os.fspath(site)!r})")
    assert contents(user.bundle) == contents(built.bundle)

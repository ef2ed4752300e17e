"""A YAML spec to the variants that it asks for."""

from collections.abc import Mapping
from pathlib import Path

from quackc.model.family import Family
from quackc.spec.document import read_document
from quackc.spec.expansion import Expansion, Skip, expand
from quackc.spec.problems import Problems, SpecError
from quackc.spec.reader import Reader

__all__ = ["Expansion", "Skip", "SpecError", "load_spec"]


def load_spec(path: Path, families: Mapping[str, Family]) -> Expansion:
    """Raises one SpecError with all of the file's faults."""
    problems = Problems(path)
    spec = Reader(families, problems).spec(read_document(path, problems), path.stem)
    return expand(spec, problems)

"""The source files that a kernel depends on, found by reading imports rather than by running them."""

import ast
import hashlib
import importlib.util
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from quackc.model.errors import QuackcError


@dataclass(frozen=True)
class _Module:
    path: Path
    source: bytes
    imports: frozenset[str]


class Sources:
    """Follows imports within a module's own top-level package.

    A package's __init__.py counts only where something is imported from it, not where it is merely a
    parent. So a kernel can import a family's plan without depending on the family's cost model.
    """

    def __init__(self) -> None:
        self._modules: dict[str, _Module] = {}
        self._digests: dict[tuple[str, ...], str] = {}

    def digest(self, *roots: str) -> str:
        """A hash of these modules and of all that they import."""
        if roots not in self._digests:
            hashes = [(name, hashlib.sha256(self._modules[name].source).hexdigest()) for name in self.closure(roots)]
            self._digests[roots] = hashlib.sha256(repr(hashes).encode()).hexdigest()
        return self._digests[roots]

    def closure(self, roots: Iterable[str]) -> list[str]:
        reached: set[str] = set()
        pending = set(roots)
        while pending:
            name = pending.pop()
            if name not in self._modules:
                self._modules[name] = _read(name)
            reached.add(name)
            pending |= self._modules[name].imports - reached
        return sorted(reached)

    def changed(self) -> list[Path]:
        """The files that no longer hold what was hashed."""
        return [module.path for module in self._modules.values() if module.path.read_bytes() != module.source]


def _locate(name: str) -> Path | None:
    top, *rest = name.split(".")
    spec = importlib.util.find_spec(top)  # of a top-level name, so nothing is imported
    if not (spec and spec.origin):
        return None
    stem = Path(spec.origin).parent.joinpath(*rest)
    candidates = [stem / "__init__.py", stem.with_suffix(".py")] if rest else [Path(spec.origin)]
    return next((path for path in candidates if path.is_file()), None)


def _read(name: str) -> _Module:
    path = _locate(name)
    if path is None:
        raise QuackcError(f"The source of the module {name} cannot be found.")
    source = path.read_bytes()
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        raise QuackcError(f"{path}:{error.lineno}: {error.msg}") from None
    package = name if path.name == "__init__.py" else name.rpartition(".")[0]
    top = name.partition(".")[0]
    imports = set()
    for candidates in _imports(tree, package):
        if candidates[0].partition(".")[0] == top:
            imports.update([candidate for candidate in candidates if _locate(candidate)][:1])
    return _Module(path, source, frozenset(imports))


def _imports(node: ast.AST, package: str) -> Iterator[tuple[str, ...]]:
    """For each name imported, the modules that may provide it, in Python's order of preference."""
    if isinstance(node, ast.Import):
        yield from ((alias.name,) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        yield from ((f"{module}.{alias.name}", module) for alias in node.names)
    else:
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):  # most nodes are expressions, and none holds an import
                yield from _imports(child, package)

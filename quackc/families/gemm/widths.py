"""Which of an epilogue's values are paired, with a gate and an up value for each column.

Values that meet element by element are all paired or all single. Only a gated function and its
backward form cross between the two.
"""

from collections.abc import Iterator, Mapping

from quackc.families.gemm.expression import GATED, Index, Node
from quackc.model.errors import BadDefinition


def find_pairs(outputs: Mapping[str, Node], indices: Mapping[str, Index]) -> dict[str, bool]:
    """Whether acc, each output and each operand that has columns is paired."""
    has_columns = {"acc"} | {name for name, index in indices.items() if "n" in index}
    paired: dict[str, bool] = {}

    def sources(node: Node) -> Iterator[Node]:
        """The nodes that this one takes its width from."""
        if _own_width(node) is not None or node.value in has_columns:
            yield node
        else:
            for argument in node.arguments:
                yield from sources(argument)

    def known_width(node: Node) -> bool | None:
        widths = (paired.get(str(source.value), _own_width(source)) for source in sources(node))
        return next((width for width in widths if width is not None), None)

    def settle(output: str, node: Node, width: bool) -> None:
        for source in sources(node):
            found = paired.setdefault(str(source.value), width) if source.op == "name" else _own_width(source)
            if found != width:
                raise BadDefinition(
                    "widths do not agree: a gated function halves the columns and its backward form doubles "
                    "them, so what goes into one cannot be combined with what comes out",
                    output,
                )

    for name, root in outputs.items():
        for node in root.steps():
            if _own_width(node) is not None:
                for place, argument in enumerate(node.arguments):
                    settle(name, argument, place == 0 and node.op != "pair")
    pending = dict(outputs)
    while pending:
        name = next((name for name in pending if known_width(pending[name]) is not None), next(iter(pending)))
        paired[name] = bool(known_width(pending[name]))
        settle(name, pending.pop(name), paired[name])
    return paired


def _own_width(node: Node) -> bool | None:
    if node.op in GATED:
        return False
    return True if node.op == "pair" or node.op.removeprefix("d") in GATED else None

"""An entry's `exclude` rules, indexed so that a test is one lookup an option, however many rules there are."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from quackc.model.family import Options, OptionValue, spelled


class Exclusions:
    """Sets of rules are the bits of an integer."""

    def __init__(self, rules: Sequence[Mapping[str, Iterable[OptionValue]]]) -> None:
        self._all = (1 << len(rules)) - 1
        self._naming: dict[str, int] = defaultdict(int)
        self._accepting: dict[tuple[str, str], int] = defaultdict(int)
        for index, rule in enumerate(rules):
            for option, values in rule.items():
                self._naming[option] |= 1 << index
                for value in values:
                    self._accepting[option, spelled(value)] |= 1 << index

    def match(self, options: Options) -> bool:
        """Whether some rule accepts the value of every option that it names."""
        left = self._all
        for option, naming in self._naming.items():
            accepting = self._accepting.get((option, spelled(options[option])), 0) if option in options else 0
            left &= ~naming | accepting
        return bool(left)

"""The errors that every layer shares."""


class QuackcError(Exception):
    """A refusal or a failure whose message is meant for the user."""


class BadCall(QuackcError):
    """The request itself is wrong, rather than the work failed. The command line exits with status 2."""


class Illegal(QuackcError):
    """Option values that are each valid but cannot be built together."""

    def __init__(self, reason: str, *options: str) -> None:
        super().__init__(reason)
        self.options = options  # the options to blame, most to blame first


class BadDefinition(QuackcError):
    """A fault in one of a spec's named definitions, such as an epilogue."""

    def __init__(self, reason: str, key: str | None = None) -> None:
        super().__init__(reason)
        self.key = key  # the entry at fault, where the definition is a mapping

"""The loader: everything that a process needs to run a bundle."""

from quackc.runtime.library import Library, validate

__all__ = ["Library", "validate"]

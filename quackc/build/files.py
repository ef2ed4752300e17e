"""Writing files that other processes may be reading."""

import os
import re
from pathlib import Path

SCRATCH_NAME = re.compile(r"\.quackc-[0-9a-f]{16}\.tmp")


def write_atomically(path: Path, content: bytes) -> None:
    """A reader finds the old file or the new, even if this process is killed."""
    scratch = path.with_name(f".quackc-{os.urandom(8).hex()}.tmp")
    try:
        scratch.write_bytes(content)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content

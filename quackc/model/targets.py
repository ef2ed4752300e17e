"""GPU architectures that a spec can name."""

from typing import NamedTuple


class Target(NamedTuple):
    name: str
    capability: tuple[int, int]
    shared_bytes: int  # the most dynamic shared memory that one block can have
    aliases: tuple[str, ...]


TARGETS = {
    target.name: target
    for target in (
        Target("sm_90a", (9, 0), 227 * 1024, ("sm90a", "sm_90", "sm90", "90a", "90", "9.0", "9.0a", "hopper")),
    )
}

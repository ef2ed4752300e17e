"""Bounds far above real use. A spec past one is refused before anything is expanded."""

MOST_BYTES = 1 << 20
MOST_DEPTH = 32
MOST_NODES = 100_000  # keys, values, lists and mappings, with every alias written out
MOST_VARIANTS = 100_000
MOST_PROBLEMS = 200

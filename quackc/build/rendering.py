"""JSON for people and for diffs. The standard indentation gives every number a line, and is slow."""

import json


def render_json(value: object, levels: int, indent: str = "\n") -> str:
    """Break up the outer `levels` of containers, except those that fit on a line."""
    compact = json.dumps(value)
    if levels == 0 or len(compact) <= 120 or not isinstance(value, (dict, list)):
        return compact
    inner = indent + "  "
    if isinstance(value, dict):
        items = [f"{json.dumps(key)}: {render_json(item, levels - 1, inner)}" for key, item in value.items()]
    else:
        items = [render_json(item, levels - 1, inner) for item in value]
    return compact[0] + inner + f",{inner}".join(items) + indent + compact[-1]

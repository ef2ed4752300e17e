"""Check records: which cubins have run on a GPU, and with what result."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from quackc.model.errors import QuackcError

FORMAT_VERSION = 1

# By the cubin's SHA-256: {"variant": id, "recipe": digest, "passed": bool, "gpu": name, ...}
Records = dict[str, dict[str, Any]]


def records_path(folder: Path, bundle_name: str) -> Path:
    return folder / f"{bundle_name}.checks.json"


def recipe_digest(entry: dict[str, Any]) -> str:
    """A cubin is proved only together with the recipe that launched it."""
    return hashlib.sha256(json.dumps(entry["recipe"], sort_keys=True).encode()).hexdigest()[:16]


def record_for(entry: dict[str, Any], records: Records) -> dict[str, Any] | None:
    """The record of one of a manifest's variants, if it has one that still holds."""
    record = records.get(entry["sha256"])
    return record if record and record["recipe"] == recipe_digest(entry) else None


def read_records(path: Path) -> Records:
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise QuackcError(f"{path} has format_version {content['format_version']}. Upgrade quackc.")
        records: Records = content["records"]
        for record in records.values():
            if not all(isinstance(record[key], kind) for key, kind in _REQUIRED.items()):
                raise TypeError("a field has the wrong type")
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise QuackcError(f"{path} is not a file of check records ({error!r}). Restore or delete it.") from None
    return records


def write_records(path: Path, records: Records) -> None:
    """One line a record, in order of variant, so that a diff reads well."""
    ordered = sorted(records.items(), key=lambda item: (item[1]["variant"], item[0]))
    lines = ",\n".join(f"{json.dumps(digest)}: {json.dumps(record)}" for digest, record in ordered)
    scratch = path.with_name(f".{path.name}.{os.getpid()}")
    scratch.write_text(f'{{"format_version": {FORMAT_VERSION}, "records": {{\n{lines}\n}}}}\n')
    scratch.replace(path)


_REQUIRED = {"variant": str, "recipe": str, "passed": bool, "gpu": str}

"""`quackc build`."""

import gc
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click
import platformdirs

from quackc.build.bundle import check_destination, publish
from quackc.build.cache import Cache
from quackc.build.compiler import Compiler
from quackc.build.manifest import make_manifest, summary
from quackc.build.pruning import pruned
from quackc.build.toolchain import dsl_versions, fingerprint
from quackc.cli.output import counted, echo_json, json_option
from quackc.cli.progress import watch
from quackc.families import FAMILIES
from quackc.model.errors import BadCall
from quackc.model.family import spelled
from quackc.model.records import read_records, records_path
from quackc.model.tuning import Winner, present, read_table, stale, table_name, warnings_about
from quackc.runtime import validate
from quackc.spec import Expansion, Skip, SpecError, load_spec

_PATH = click.Path(path_type=Path)


@dataclass(frozen=True)
class _Order:
    spec: Path
    expansion: Expansion
    folder: Path
    tuning: Sequence[Winner] = ()

    @property
    def table(self) -> Path:
        return self.spec.with_name(table_name(self.expansion.name))


@click.command()
@click.argument("specs", metavar="SPEC...", nargs=-1, required=True, type=_PATH)
@click.option("-o", "--output", metavar="DIR", type=_PATH, help="The bundle's folder.  [default: artifacts/NAME]")
@click.option(
    "-j",
    "--jobs",
    metavar="N",
    type=click.IntRange(min=1),
    default=lambda: len(os.sched_getaffinity(0)),
    help="Variants to compile at once.  [default: one a core]",
)
@click.option(
    "--cache-dir",
    metavar="DIR",
    type=_PATH,
    envvar="QUACKC_CACHE_DIR",
    default=lambda: platformdirs.user_cache_path("quackc"),
    help="Where compiled variants are kept.  [default: $QUACKC_CACHE_DIR, or ~/.cache/quackc]",
)
@click.option(
    "--timeout",
    metavar="SECONDS",
    type=click.IntRange(min=1, max=10**6),
    default=300,
    help="The longest that one variant may take.  [default: 300]",
)
@click.option("--prune", is_flag=True, help="Keep only the tuning table's winners and each op's fall-backs.")
@click.option("--dry-run", is_flag=True, help="List the variants, and compile and write nothing.")
@json_option
def build(
    specs: Sequence[Path],
    output: Path | None,
    jobs: int,
    cache_dir: Path,
    timeout: int,
    prune: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Compile each SPEC into a bundle of cubins and a manifest. Needs no GPU."""
    if output and len(specs) > 1:
        raise BadCall(
            f"-o names one bundle's folder, but there are {len(specs)} specs. Leave it out, or build each alone."
        )
    # Expansion makes many objects and no garbage, and collecting would take a third of its time.
    gc.disable()
    orders = _read_orders(specs, output)
    gc.freeze()
    gc.enable()
    orders = [_with_tuning(order, prune) for order in orders]
    for order in orders:
        _explain_skips(order)
        if not dry_run:
            check_destination(order.folder)

    bundles = []
    for order in orders:
        variants = order.expansion.variants
        report: dict[str, Any] = {"name": order.expansion.name, "spec": str(order.spec), "folder": str(order.folder)}
        totals = f"{counted(len(variants), 'variant')} of {counted(len({v.op.id for v in variants}), 'op')}"
        if dry_run:
            click.echo(f"{order.spec}: {totals} would go to {order.folder}", err=True)
            text = "\n".join(variant.id for variant in variants)
        else:
            report |= _build(order, Cache(cache_dir), jobs, timeout)
            work = (
                f"{report['compiled']} compiled, {report['cached']} from the cache"
                if report["changed"]
                else "up to date"
            )
            text = f"{order.folder}: {totals}, {work}"
        bundles.append(report)
        if not as_json:
            click.echo(text)
    if as_json:
        echo_json({"bundles": bundles, **_contents([order.expansion for order in orders])})


def _read_orders(specs: Sequence[Path], output: Path | None) -> list[_Order]:
    """Read every spec before building any, so that all errors come at once."""
    orders: dict[Path, _Order] = {}
    errors = []
    for spec in {spec.resolve(): spec for spec in specs}.values():
        try:
            expansion = load_spec(spec, FAMILIES)
        except SpecError as error:
            errors.append(str(error))
            continue
        folder = output or Path("artifacts", expansion.name)
        if folder in orders:
            errors.append(f"{spec}: {orders[folder].spec} is named {expansion.name} too. Give each its own `name:`.")
        orders[folder] = _Order(spec, expansion, folder)
    if errors:
        raise BadCall("\n".join(errors))
    return list(orders.values())


def _with_tuning(order: _Order, prune: bool) -> _Order:
    variants = order.expansion.variants
    table = read_table(order.table) if order.table.exists() else []
    tuning, gone = present(table, {variant.id: variant.op.id for variant in variants})
    _warn_of_tuning(order, gone, [])
    if prune:
        variants = pruned(variants, {winner["variant"] for winner in tuning}, FAMILIES)
    return replace(order, expansion=replace(order.expansion, variants=variants), tuning=tuning)


def _warn_of_tuning(order: _Order, gone: Sequence[Winner], changed: Sequence[Winner]) -> None:
    for warning in warnings_about(gone, changed):
        click.echo(f"{order.table}: {warning} Run `quackc tune`.", err=True)


def _build(order: _Order, cache: Cache, jobs: int, timeout: int) -> dict[str, Any]:
    name, variants = order.expansion.name, order.expansion.variants
    records = read_records(records_path(order.spec.parent, name))
    dsl = dsl_versions()
    binaries, compiled = Compiler(cache, fingerprint(dsl), jobs, timeout, watch).binaries(variants)
    manifest = make_manifest(name, variants, binaries, dsl, records) | {"tuning": list(order.tuning)}
    validate(manifest)
    _warn_of_tuning(order, [], stale(order.tuning, manifest["variants"]))
    changed = publish(order.folder, manifest, {name: binary.cubin for name, binary in binaries.items()})
    for entry in manifest["variants"]:
        if entry["check"] and not entry["check"]["passed"]:
            warning = f"WARNING: {entry['id']} FAILED its check on {entry['check']['gpu']}. Do not deploy this bundle."
            click.secho(warning, err=True, fg="red", bold=True)
    return {"compiled": compiled, "cached": len(variants) - compiled, "changed": changed}


def _explain_skips(order: _Order) -> None:
    by_reason: dict[tuple[int, str], list[Skip]] = defaultdict(list)
    for skip in order.expansion.skips:
        by_reason[skip.line, skip.reason].append(skip)
    for (line, reason), skips in by_reason.items():
        first = skips[0]
        shared = [
            f"{name} {spelled(first.options[name])}"
            for name in first.blamed
            if name in first.options and all(skip.options.get(name) == first.options[name] for skip in skips)
        ]
        which = f" with {', '.join(shared)}" if shared else ""
        click.echo(f"{order.spec}:{line}: skipped {counted(len(skips), 'combination')}{which}: {reason}", err=True)


def _contents(expansions: Sequence[Expansion]) -> dict[str, Any]:
    return {
        "variants": [summary(variant) | {"bundle": spec.name} for spec in expansions for variant in spec.variants],
        "skipped": [
            {
                "bundle": spec.name,
                "line": skip.line,
                "arch": skip.arch,
                "options": {name: spelled(value) for name, value in skip.options.items()},
                "reason": skip.reason,
            }
            for spec in expansions
            for skip in spec.skips
        ],
    }

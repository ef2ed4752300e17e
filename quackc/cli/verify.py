"""`quackc verify`."""

from pathlib import Path

import click

from quackc.build.verification import verify_bundle
from quackc.cli.output import bundle_argument, counted, echo_json, json_option


@click.command()
@bundle_argument
@json_option
def verify(bundle: Path, as_json: bool) -> None:
    """Check BUNDLE's format, its hashes, and each cubin against its entry. Needs no GPU."""
    count, faults = verify_bundle(bundle)
    if as_json:
        echo_json({"ok": not faults, "variants": count, "faults": [vars(fault) for fault in faults]})
    else:
        for fault in faults:
            click.echo(f"{fault.variant}: {fault.message}" if fault.variant else fault.message)
        verdict = counted(len(faults), "fault") if faults else f"{counted(count, 'variant')} verified"
        click.echo(f"{bundle}: {verdict}")
    if faults:
        raise SystemExit(1)

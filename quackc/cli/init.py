"""`quackc init`."""

from pathlib import Path

import click

from quackc.build.files import holds, write_atomically
from quackc.model.errors import QuackcError

_SHIPPED = Path(__file__).parents[1] / "shipped_specs"


@click.command()
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(file_okay=False, path_type=Path))
@click.option("--force", is_flag=True, help="Replace files that differ from the shipped ones.")
def init(folder: Path, force: bool) -> None:
    """Write the shipped specs, their check records and the models' shapes to DIR/specs/."""
    shipped = sorted(path for path in _SHIPPED.rglob("[!.]*") if path.is_file())
    if not shipped:
        raise QuackcError(f"{_SHIPPED} holds no specs. Install quackc again.")
    specs = folder / "specs"
    for source in shipped:
        path, content = specs / source.relative_to(_SHIPPED), source.read_bytes()
        if holds(path, content):
            click.echo(f"{path}: up to date")
        elif path.exists() and not force:
            click.echo(f"{path}: kept, though it differs from the shipped file. --force replaces it.")
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)
            click.echo(f"{path}: written")
    click.echo(f"Next: quackc build {specs / 'gemm.yaml'}", err=True)

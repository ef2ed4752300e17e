"""`quackc bench`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from quackc.cli.output import echo_json, echo_table, json_option
from quackc.measure.gpu import find_gpu
from quackc.measure.lineup import DEFAULT_OP, make_lineup
from quackc.measure.shapes import BANDS, band_shapes, parse_shape
from quackc.model.errors import QuackcError
from quackc.model.manifest import read_manifest


@click.command()
@click.argument("bundle", type=click.Path(path_type=Path))
@click.option(
    "--band", "bands", type=click.Choice(list(BANDS)), multiple=True, help="Part of the dense set.  [default: all]"
)
@click.option("--shape", "shapes", metavar="MxNxK", multiple=True, help="A shape of your own.")
@click.option("--op", "patterns", metavar="GLOB", multiple=True, help=f"Dense ops to time.  [default: {DEFAULT_OP}]")
@click.option("--every-variant", is_flag=True, help="Also time each variant, beside the loader's choice.")
@click.option("--constant-weights", is_flag=True, help="Call with constant_weights=True.")
@click.option("--rounds", metavar="N", type=click.IntRange(1, 1000), default=11, help="Of each race.  [default: 11]")
@json_option
def bench(
    bundle: Path,
    bands: Sequence[str],
    shapes: Sequence[str],
    patterns: Sequence[str],
    every_variant: bool,
    constant_weights: bool,
    rounds: int,
    as_json: bool,
) -> None:
    """Time the dense ops of BUNDLE against cuBLAS. Needs torch and a GPU."""
    manifest = read_manifest(bundle)
    lineup = make_lineup(manifest, patterns, every_variant)
    standard = [shape for band in bands or (() if shapes else BANDS) for shape in band_shapes(band)]
    wanted = list(dict.fromkeys([*standard, *map(parse_shape, shapes)]))
    gpu = find_gpu(manifest["least_driver"])

    import torch

    from quackc.measure.bench import Bench
    from quackc.measure.report import means
    from quackc.runtime import Library

    runner = Bench(Library(bundle), lineup, rounds, constant_weights, gpu.device)
    results = []
    for done, shape in enumerate(wanted, 1):
        click.echo(f"[{done}/{len(wanted)}] {shape}", err=True)
        try:
            results += runner.run(shape)
        except torch.OutOfMemoryError:
            raise QuackcError(f"The operands of {shape} do not fit in the GPU's free memory.") from None
    report = {
        "gpu": gpu.name,
        "driver": gpu.driver,
        "torch": torch.__version__,
        "constant_weights": constant_weights,
        "rounds": rounds,
        "results": [result.as_json() for result in results],
        "means": means(results),
    }
    (echo_json if as_json else _print_report)(report)
    if any(result.faults or result.refusal for result in results):
        raise SystemExit(1)


def _print_report(report: Mapping[str, Any]) -> None:
    for op in dict.fromkeys(result["op"] for result in report["results"]):
        results = [result for result in report["results"] if result["op"] == op]
        rows = [["MxNxK", "us", "spread", "cuBLAS us", "spread", "x cuBLAS", "of limit", "over plain", "variant"]]
        for result in results:
            shape = f"{result['m']}x{result['n']}x{result['k']}"
            note = f"refused: {result['refusal']}" if result["refusal"] else result["variant"].removeprefix(f"{op}_")
            rows.append([shape, *_timing(result.get("ours")), *_timing(result.get("cublas")), *_ratios(result), note])
            for variant, timing in sorted(result["variants"].items(), key=lambda item: float(item[1]["us"])):
                rows.append(["", *_timing(timing), *[""] * 5, variant.removeprefix(f"{op}_")])
            rows += [["", "WRONG", *[""] * 6, f"{variant}: {fault}"] for variant, fault in result["faults"].items()]
        for mean in report["means"]:
            if mean["op"] == op:
                note = f"worst {mean['worst_over_cublas']:.3f}; cuBLAS is at {mean['cublas_share_of_limit']:.2f}"
                rows.append([f"mean, {mean['band']}", *[""] * 4, *_ratios(mean), note])
        filled = [column for column in range(len(rows[0])) if any(row[column] for row in rows[1:])]
        click.echo(op)
        echo_table([[row[column] for column in filled] for row in rows], indent="  ")
    click.echo(
        f"{report['gpu']}, driver {report['driver']}, torch {report['torch']}; medians of {report['rounds']} rounds; "
        f"constant_weights {'on' if report['constant_weights'] else 'off'}"
    )


def _timing(timing: Mapping[str, float] | None) -> list[str]:
    return [f"{timing['us']:.1f}", f"{timing['spread']:.1%}"] if timing else ["", ""]


def _ratios(row: Mapping[str, Any]) -> list[str]:
    if "speed_over_cublas" not in row:
        return ["", "", ""]
    over_plain = f"{row['time_over_plain'] - 1:+.1%}" if "time_over_plain" in row else ""
    return [f"{row['speed_over_cublas']:.3f}", f"{row['share_of_limit']:.2f}", over_plain]

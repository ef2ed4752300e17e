"""The report of `quackc bench`, as text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click

from quackc.cli.output import counted, echo_table

Row = Mapping[str, Any]


def caption(report: Row) -> str:
    return (
        f"{report['gpu']}, driver {report['driver']}, torch {report['torch']}; medians of {report['rounds']} rounds; "
        f"constant_weights {'on' if report['constant_weights'] else 'off'}"
    )


def print_report(report: Row) -> None:
    for op in dict.fromkeys(result["op"] for result in report["results"]):
        results = [result for result in report["results"] if result["op"] == op]
        click.echo(op)
        echo_table(list(_shape_rows(op, results)), indent="  ")
        if means := [mean for mean in report["means"] if mean["op"] == op]:
            click.echo()
            echo_table(list(_mean_rows(means)), indent="  ")
        for line in _rival_faults(results):
            click.echo(f"  {line}")
        click.echo()
    if report["stopped"]:
        click.echo(f"STOPPED {report['stopped']}")
    click.echo(caption(report))


def _shape_rows(op: str, results: Sequence[Row]) -> Iterator[list[str]]:
    rivals = list(dict.fromkeys(name for result in results for name in result["rivals"]))
    blanks = [""] * len(rivals)
    yield ["MxNxK", "us", "spread", "of limit", *(f"x {name}" for name in rivals), "variant"]
    for result in results:
        met = result["rivals"]
        speedups = [f"{met[name]['speedup']:.3f} ({met[name]['spread']:.1%})" if name in met else "" for name in rivals]
        note = f"refused: {result['refusal']}" if result["refusal"] else result["variant"].removeprefix(f"{op}_")
        yield [_shape(result), *_timing(result["ours"]), *speedups, note]
        for variant, timing in sorted(result["variants"].items(), key=lambda item: float(item[1]["us"])):
            yield ["", *_timing(timing), *blanks, variant.removeprefix(f"{op}_")]
        for variant, fault in result["faults"].items():
            yield ["", "WRONG", "", "", *blanks, f"{variant}: {fault}"]


def _mean_rows(means: Sequence[Row]) -> Iterator[list[object]]:
    yield ["against", "band", "shapes", "speed-up", "worst", "at", "of limit", "rival of limit", "rival x cuBLAS"]
    for mean in means:
        speedups = f"{mean['speedup']:.3f}", f"{mean['worst']:.3f}"
        shares = f"{mean['share_of_limit']:.2f}", f"{mean['rival_share_of_limit']:.2f}"
        standing = f"{mean['rival_over_cublas']:.3f}"
        yield [mean["rival"], mean["band"], mean["shapes"], *speedups, mean["worst_shape"], *shares, standing]


def _rival_faults(results: Sequence[Row]) -> Iterator[str]:
    """Each fault once, since a peer that cannot start fails in the same way on every shape."""
    shapes: dict[tuple[str, str], list[str]] = {}
    for result in results:
        for fault in result["rival_faults"].items():
            shapes.setdefault(fault, []).append(_shape(result))
    for (rival, fault), (first, *others) in shapes.items():
        more = f" and {counted(len(others), 'other shape')}" if others else ""
        yield f"FAILED {rival} at {first}{more}: {fault}"


def _shape(result: Row) -> str:
    return f"{result['m']}x{result['n']}x{result['k']}"


def _timing(timing: Row | None) -> list[str]:
    return [f"{timing['us']:.1f}", f"{timing['spread']:.1%}", f"{timing['share_of_limit']:.2f}"] if timing else [""] * 3

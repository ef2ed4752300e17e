"""Which of a bundle's ops and variants take part in a benchmark."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from quackc.families.gemm.op import make_op, problem_of
from quackc.measure.shapes import Shape
from quackc.model.errors import BadCall
from quackc.model.manifest import Manifest
from quackc.model.signature import Op

DEFAULT_OP = "gemm_bf16_kkn_none"
CUBLAS, PLAIN = "cuBLAS", "plain op"  # rivals, as reports name them


@dataclass(frozen=True)
class Lineup:
    ops: Sequence[Op]
    plain: Mapping[str, str]  # for an op that does more than multiply, the one that does not
    forced: Mapping[str, Sequence[str]]  # by op, the variants to time beside the loader's choice

    def ops_for(self, shape: Shape) -> list[Op]:
        return [op for op in self.ops if shape.gated or not is_gated(op)]


def is_gated(op: Op) -> bool:
    return problem_of(op.options).epilogue.paired_acc


def product_of(op: Op) -> Op:
    """The op with the same layout and dtypes that only multiplies."""
    return make_op({name: op.options[name] for name in ("dtype", "out_dtype", "a_major", "b_major", "d_major")}, {})


def make_lineup(manifest: Manifest, patterns: Sequence[str], every_variant: bool) -> Lineup:
    gemms = (Op.from_json(entry) for entry in manifest["ops"] if entry["family"] == "gemm")
    dense = {op.id: op for op in gemms if not problem_of(op.options).grouped}
    asked: dict[str, Op] = {}
    for pattern in patterns or [DEFAULT_OP]:
        found = {name: op for name, op in dense.items() if fnmatchcase(name, pattern)}
        if not found:
            offer = f"Give --op one of: {', '.join(dense)}" if dense else "It has only batched or grouped ones"
            raise BadCall(f"The bundle has no dense op that matches {pattern}. {offer}.")
        asked |= found
    products = {name: product_of(op).id for name, op in asked.items()}
    plain = {name: product for name, product in products.items() if product != name and product in dense}
    variants = manifest["variants"] if every_variant else []
    return Lineup(
        ops=[dense[name] for name in dict.fromkeys([*plain.values(), *asked])],
        plain=plain,
        forced={name: [variant["id"] for variant in variants if variant["op"] == name] for name in asked},
    )

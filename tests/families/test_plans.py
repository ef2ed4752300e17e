"""What must hold for every legal plan, tried on a seeded sample of them."""

import itertools
import random

import pytest

from quackc.families.gemm.plan import BARRIER_BYTES, vectors_along
from quackc.model.dtypes import DTYPES
from quackc.model.errors import Illegal
from quackc.model.recipe import TensorMap
from quackc.runtime import validate
from scripts.pairwise_spec import EPILOGUES, FEATURES, GEMM, OP_OPTIONS, TARGET
from tests.runtime.fakes import bundles

SAMPLE = 600


def draw(rng):
    entry = {name: values[0] if rng.random() < 0.4 else rng.choice(values) for name, values in FEATURES.items()}
    if entry["schedule"] == "general":
        entry |= {"cluster": (1, 1), "split_k": 1, "swap_ab": False}
    elif rng.random() < 0.7:
        entry["tile"] = (64 * rng.randint(1, 4), 8 * rng.randint(1, 32))[:: -1 if entry["swap_ab"] else 1]
    op = GEMM.op({name: entry[name] for name in OP_OPTIONS}, EPILOGUES)
    return GEMM.variant(op, {name: entry[name] for name in entry.keys() - OP_OPTIONS}, TARGET)


@pytest.fixture(scope="module")
def variants():
    rng, found = random.Random(0), {}
    while len(found) < SAMPLE:
        try:
            variant = draw(rng)
        except Illegal as refusal:
            assert refusal.options and set(refusal.options) <= FEATURES.keys(), refusal
        else:
            assert found.setdefault(variant.id, variant).recipe == variant.recipe
    return list(found.values())


def regions(plan):
    """Each one's start, the least that it must hold, and its alignment. A swizzle repeats every eight rows."""
    for feed in plan.feeds:
        yield feed.offset, plan.stages * feed.stage_bytes, 8 * feed.box.pitch
    for staging in plan.stagings:
        yield staging.offset, 4 * plan.warpgroups * staging.depth * staging.chunk_bytes, 8 * staging.box.pitch
    vectors = len(vectors_along(plan.problem, plan.columns.axis))
    yield plan.vectors_offset, plan.warpgroups * vectors * plan.step(plan.columns.axis) * 4, 16
    yield plan.partials_offset, (plan.split_k - 1) * plan.partial_bytes, 16
    for name, start in vars(plan.barriers).items():
        yield start, BARRIER_BYTES * (plan.stages if name in ("full", "empty") else 1), BARRIER_BYTES


def test_the_sample_has_every_kind_of_variant(variants):
    for name in "schedule", "persistence", "swap_ab", "split_k", "cluster", "varlen", "gather", "epilogue":
        assert {(variant.schedule | variant.op.options)[name] for variant in variants} == set(FEATURES[name])


def test_regions_of_shared_memory_are_aligned_apart_and_within_the_target(variants):
    for variant in variants:
        used = sorted(region for region in regions(variant.plan) if region[1])
        assert all(start % alignment == 0 for start, _, alignment in used), variant.id
        starts = [start for start, _, _ in used[1:]] + [variant.recipe.shared_bytes]
        assert all(start + size <= after for (start, size, _), after in zip(used, starts, strict=True)), variant.id
        assert variant.recipe.shared_bytes <= TARGET.shared_bytes, variant.id


def test_the_copies_of_a_stage_fill_it_exactly_once(variants):
    for variant in variants:
        for feed in variant.plan.feeds:
            parts = itertools.product(feed.pieces(), range(feed.sharers))
            starts = sorted(offset + sharer * feed.box.bytes for (_, _, offset), sharer in parts)
            assert starts == list(range(0, feed.stage_bytes, feed.box.bytes)), variant.id
            assert feed.box.bytes % 128 == 0, variant.id  # TMA's alignment in shared memory


def test_boxes_keep_the_drivers_rules_for_a_tiled_tensor_map(variants):
    maps = [(v.id, each) for v in variants for each in v.recipe.parameters if isinstance(each, TensorMap)]
    assert len(maps) > SAMPLE
    for where in maps:
        tensor_map = where[1]
        row_bytes = tensor_map.box[0] * DTYPES[tensor_map.dtype].bytes
        assert len(tensor_map.box) == len(tensor_map.sizes) == len(tensor_map.strides) + 1 <= 5, where
        assert all(1 <= side <= 256 for side in tensor_map.box), where
        assert row_bytes % 16 == 0, where
        assert tensor_map.swizzle in (0, 32, 64, 128), where
        assert not tensor_map.swizzle or row_bytes <= tensor_map.swizzle, where


def test_blocks_clusters_and_registers_fit_the_hardware(variants):
    for variant in variants:
        plan, recipe = variant.plan, variant.recipe
        assert recipe.block % 32 == 0 and recipe.block <= 1024 and recipe.cluster <= 8, variant.id
        if plan.registers:
            producer, consumer = plan.registers
            assert all(24 <= count <= 256 and count % 8 == 0 for count in plan.registers), variant.id
            assert 128 * (producer + plan.warpgroups * consumer) <= 65536, variant.id


def test_the_launcher_accepts_every_recipe(variants):
    entries = [bundles.variant(each.id, each.op.id, each.cost, **vars(each.recipe)) for each in variants]
    assert validate(bundles.manifest({each.op.id: each.op for each in variants}.values(), entries)) is None

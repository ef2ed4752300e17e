"""What must hold for every legal plan, tried on a seeded sample of them."""

import itertools
import random

import pytest

from quackc.families.gemm.plan import BARRIER_BYTES, vectors_along
from quackc.families.gemm.planners import PLANNERS
from quackc.families.gemm.planners.planner import Schedule
from quackc.families.gemm.recipe import make_recipe
from quackc.model.dtypes import DTYPES
from quackc.model.errors import Illegal
from quackc.model.recipe import TensorMap
from quackc.model.targets import TARGETS
from quackc.runtime import validate
from scripts.pairwise_spec import FEATURES, GEMM, TARGET, legal_entry, variant_of
from tests.runtime.fakes import bundles

SAMPLE = 400
MMA_SYNC = "general", "multistage", "specialised"


def draw(rng):
    """A legal entry, often with another tile or for another arch, for which it may not be."""
    entry = legal_entry({"schedule": rng.choice(FEATURES["schedule"])}, rng)
    unit = 16 if entry["schedule"] in MMA_SYNC else 64
    if rng.random() < 0.6:
        entry["tile"] = (unit * rng.randint(1, 256 // unit), 8 * rng.randint(1, 32))[:: -1 if entry["swap_ab"] else 1]
    return variant_of(entry, rng.choice([*TARGETS.values()]) if entry["schedule"] in MMA_SYNC else TARGET)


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


def ring(plan):
    """Each region's start, the least that it must hold, and its alignment. A swizzle repeats every eight rows."""
    return [(operand.offset, plan.stages * operand.stage_bytes, 8 * operand.box.pitch) for operand in plan.operands]


def epilogue(plan):
    owners = 4 * plan.warpgroups // plan.k_slices
    for staging in plan.stagings:
        yield staging.offset, owners // plan.buffer_warps * staging.depth * staging.chunk_bytes, 8 * staging.box.pitch
    yield plan.partials_offset, (plan.split_k - 1 + owners * (plan.k_slices - 1)) * plan.partial_bytes, 16


def rest(plan):
    for scales in plan.scales:
        yield scales.offset, plan.stages * scales.slots * scales.count * 4, 16
    vectors = len(vectors_along(plan.problem, plan.columns.axis))
    yield plan.vectors_offset, plan.warpgroups * vectors * plan.step(plan.columns.axis) * 4, 16
    counts = {"full": plan.stages, "empty": plan.stages, "relay": (2 + 6 // 2) * plan.relays_work}  # and six words
    for name, start in plan.barriers._asdict().items() if plan.has_producer else ():
        yield start, BARRIER_BYTES * counts.get(name, 1), BARRIER_BYTES


def live_together(plan):
    """Without a producer, the mainloop and the epilogue take turns."""
    phases = [[*ring(plan), *epilogue(plan)]] if plan.has_producer else [ring(plan), epilogue(plan)]
    return [sorted(region for region in [*phase, *rest(plan)] if region[1]) for phase in phases]


def test_the_sample_has_every_kind_of_variant(variants):
    for name in "schedule", "persistence", "swap_ab", "split_k", "cluster", "varlen", "gather", "epilogue":
        assert {(variant.schedule | variant.op.options)[name] for variant in variants} == set(FEATURES[name])


def test_regions_of_shared_memory_are_aligned_apart_and_within_the_target(variants):
    for variant in variants:
        for used in live_together(variant.plan):
            assert all(start % alignment == 0 for start, _, alignment in used), variant.id
            starts = [*(start for start, _, _ in used), variant.recipe.shared_bytes][1:]
            assert all(start + size <= after for (start, size, _), after in zip(used, starts, strict=True)), variant.id
        assert variant.recipe.shared_bytes <= variant.target.shared_bytes, variant.id


def test_a_layout_that_ops_share_is_the_one_that_each_would_get_alone(variants):
    for variant in variants:
        schedule = Schedule(**variant.schedule)
        alone = PLANNERS[schedule.schedule].make_plan(variant.plan.problem, schedule, variant.target)
        shared = GEMM.variant(variant.op, variant.schedule, variant.target)
        assert (shared.plan, shared.recipe) == (alone, make_recipe(alone)), variant.id


def test_a_recipe_asks_nothing_of_a_gpu_that_it_lacks(variants):
    for variant in (variant for variant in variants if variant.target != TARGET):
        recipe, has_tma = variant.recipe, variant.target.capability >= (9, 0)
        assert (recipe.cluster, recipe.pdl, variant.stand_ins) == (1, has_tma, ("sm_90a",)), variant.id
        assert has_tma or not any(isinstance(each, TensorMap) for each in recipe.parameters), variant.id


def test_columns_share_a_block_scale_only_where_tiles_start_on_a_multiple(variants):
    cut = [variant.plan for variant in variants if variant.plan.scales and variant.plan.problem.varlen == "n"]
    assert cut and {scales.granule for plan in cut for scales in plan.scales} == {1}


def test_the_copies_of_a_stage_fill_it_exactly_once(variants):
    for variant in variants:
        for operand in variant.plan.operands:
            parts = itertools.product(operand.panels(), range(operand.multicast))
            starts = sorted(offset + sharer * operand.box.bytes for (_, _, offset), sharer in parts)
            assert starts == list(range(0, operand.stage_bytes, operand.box.bytes)), variant.id
            assert operand.box.bytes % 128 == 0, variant.id  # TMA's alignment in shared memory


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


def test_ctas_clusters_and_registers_fit_the_hardware(variants):
    for variant in variants:
        plan, recipe = variant.plan, variant.recipe
        assert recipe.block % 32 == 0 and recipe.block <= 1024 and recipe.cluster <= 8, variant.id
        if plan.registers:
            producer, consumer = plan.registers
            assert all(24 <= count <= 256 and count % 8 == 0 for count in plan.registers), variant.id
            assert 128 * (producer + plan.warpgroups * consumer) <= 65536, variant.id


def test_the_launcher_accepts_every_recipe(variants):
    entries = [
        bundles.variant(each.id, each.op.id, each.cost, each.target.name, **vars(each.recipe)) for each in variants
    ]
    assert validate(bundles.manifest({each.op.id: each.op for each in variants}.values(), entries)) is None


def test_a_map_that_is_loaded_through_starts_at_its_tensor(variants):
    """The hardware touches its first address, however the box is clipped."""
    wrapped = 0
    for variant in variants:
        problem = variant.plan.problem
        loaded = {f"{matrix.name}.map": matrix.name for matrix in (problem.a, problem.b, *problem.tiles)}
        for parameter in (each for each in variant.recipe.parameters if each.name in loaded):
            assert parameter.address == f"address({loaded[parameter.name]})"
            wrapped += problem.varlen == "k"
    assert wrapped

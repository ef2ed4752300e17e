"""Hopper's schedules beyond the defaults, which `more_schedules` adds: those that win somewhere on an H100."""

from typing import Any

from quackc.families.gemm.planners.wgmma import can_store_wide
from quackc.families.gemm.problem import Problem
from quackc.model.family import Options
from quackc.model.shapes import listed_sizes


def _tiles(sizes: str, *splits: int, **options: Any) -> list[Options]:
    tiles: list[Any] = [listed_sizes(size) for size in sizes.split()]
    return [{"tile": tile, "split_k": split, **options} for tile in tiles for split in splits or [1]]


_SWAPPED: dict[str, Any] = {"swap_ab": True}
_PAIRS: dict[str, Any] = {"cluster": (2, 1)}  # two CTAs share each load of the weights
_ROW_PAIRS: dict[str, Any] = {"cluster": (1, 2)}
_PINGPONG: dict[str, Any] = {"schedule": "pingpong"}
_DYNAMIC: dict[str, Any] = {"persistence": "dynamic"}
_DEEP: dict[str, Any] = {"tile_k": 128}  # a small tile's stage is otherwise shorter than its barriers
_WIDE: dict[str, Any] = {"store": "wide"}
_DEFERRED: dict[str, Any] = {"store": "deferred"}
_BALANCED: dict[str, Any] = {"persistence": "balanced"}
_LARGE: dict[str, Any] = _BALANCED | _DEFERRED
_LARGE_PINGPONG: dict[str, Any] = _BALANCED | _WIDE | _PINGPONG

# Narrow tiles, with K split so that every SM streams weights.
_DECODE = (
    *_tiles("8x64", 2, 4, 8, **_SWAPPED, **_DEEP),
    *_tiles("16x64", 1, 2, 8, **_SWAPPED, **_DEEP),
    *_tiles("16x64", 1, 2, 3, 4, **_SWAPPED),
    *_tiles("16x64 32x64", 1, 2, stages=17, **_SWAPPED),
    *_tiles("16x128", 8, **_SWAPPED),
    *_tiles("32x64", 3, **_SWAPPED),
    *_tiles("32x64", 8, **_SWAPPED, **_DEEP),
    *_tiles("48x64", 1, 2, **_SWAPPED, **_DEEP),
    *_tiles("64x32 64x48 64x80 64x112"),
    *_tiles("64x48", 2),
    *_tiles("64x96", 4),
    *_tiles("64x64", 2, stages=6),
    *_tiles("64x64", 1, 4, **_DEEP),
    *_tiles("64x32", 2, **_DEEP),
    *_tiles("64x16", 4, **_DEEP),
)
# Some size makes one full wave. Small tiles wait for L2, unless large clusters share their loads.
_ONE_WAVE = (
    *_tiles("64x32 64x48 64x64 64x96", **_PAIRS, **_DEEP),
    *_tiles("64x128 192x96", **_PAIRS),
    *_tiles("128x96 128x128"),
    *_tiles("128x64 128x128", 2),
    *_tiles("64x80 128x48 128x64 128x80", **_PAIRS, **_WIDE),
    *_tiles("128x96", **_PAIRS),
    *_tiles("128x112", **_DEFERRED),
    *_tiles("128x144", **_PAIRS, **_DEFERRED),
    *_tiles("128x64", cluster=(1, 4), **_WIDE),
    *_tiles("64x32 64x96 64x128", cluster=(4, 1), **_DEEP, **_WIDE),
    *({"tile": (64, 64), "cluster": cluster, **_DEEP, **_WIDE} for cluster in ((4, 2), (2, 4))),
    *_tiles("80x64", cluster=(2, 2), **_SWAPPED, **_DEEP, **_WIDE),
    *_tiles("96x64 104x64", **_PAIRS, **_SWAPPED, **_DEEP, **_WIDE),
    *_tiles("48x64", cluster=(4, 2), **_SWAPPED, **_DEEP, **_WIDE),
    *_tiles("96x64", cluster=(1, 4), **_SWAPPED, **_DEEP, **_WIDE),
    *_tiles("96x64", cluster=(4, 2), stages=10, **_SWAPPED, **_WIDE),
    *_tiles("128x64", cluster=(2, 4), stages=8, **_SWAPPED, **_WIDE),
    *_tiles("160x64", cluster=(2, 4), **_SWAPPED, **_WIDE),
    *_tiles("104x128", **_SWAPPED, **_DEFERRED),
    *_tiles("96x128", **_ROW_PAIRS, **_SWAPPED, **_DEFERRED),
    *_tiles("88x128 96x128 112x128 120x128", **_PAIRS, **_SWAPPED, **_DEFERRED),
)
# Swapped, a tile takes tokens in eights, so that some size leaves little of the last wave empty.
_WAVES = (
    *_tiles("152x128 160x128 168x128 184x128 200x128 216x128 224x128 232x128", **_PAIRS, **_SWAPPED, **_LARGE),
    *_tiles("104x192 144x192 160x192 176x192 120x256 136x256 144x256", **_PAIRS, **_SWAPPED, **_LARGE),
    *_tiles("144x128 240x128 112x256", **_ROW_PAIRS, **_SWAPPED, **_LARGE),
    *_tiles("128x224 192x192 256x128", **_PAIRS, **_LARGE),
    *_tiles("128x256 192x128", **_ROW_PAIRS, **_LARGE),
    *_tiles("200x128", **_SWAPPED, **_LARGE),
    *_tiles("256x128", **_ROW_PAIRS, **_BALANCED),
    *_tiles("128x192", **_PAIRS, **_BALANCED, **_PINGPONG),
    *_tiles("128x176 128x208", **_PAIRS, **_LARGE_PINGPONG),
    *_tiles("176x128", **_PAIRS, **_SWAPPED, **_LARGE_PINGPONG),
    *_tiles("176x128 208x128", **_ROW_PAIRS, **_SWAPPED, **_LARGE_PINGPONG),
)
# These seldom win, but tuning tables name them, so they stay.
_EARLIER_PLAIN = (
    *_tiles("16x64 32x64", 6, **_SWAPPED),
    *_tiles("32x64 16x128 64x64", 4, **_SWAPPED),
    *_tiles("16x128", 2, **_SWAPPED),
    *_tiles("64x128", 2, 3, **_SWAPPED),
    *_tiles("64x64", stages=6),
    *_tiles("128x48 128x80 128x224"),
    *_tiles("64x64 64x96 128x48 128x80 128x96 128x144 192x96 192x128", 2),
    *_tiles("64x32 64x48 64x64 64x80 64x96", **_PAIRS),
    *_tiles("128x48 128x64 128x80 128x112 128x128 128x144 128x160 128x192 128x224 128x240", **_PAIRS),
    *_tiles("192x48 192x64 192x80 192x112 192x128 192x144 192x160", **_PAIRS),
    *_tiles("96x128 176x128 176x192", **_PAIRS, **_SWAPPED),
    *_tiles("256x128 256x144 256x160 256x192", **_ROW_PAIRS),
    *_tiles("128x144 128x176 192x112", **_PAIRS, **_PINGPONG),
    *_tiles("128x128 192x128", **_ROW_PAIRS, **_PINGPONG),
    *_tiles("176x128", **_ROW_PAIRS, **_PINGPONG, **_SWAPPED),
)
# For an N that is no multiple of 8: a router's, or a vocabulary's.
_UNALIGNED = (
    *_tiles("16x64", 4, 8, store="direct", **_SWAPPED),
    *_tiles("64x16 64x64", 4, store="direct"),
    *_tiles("128x64", store="direct"),
    *_tiles("128x256", store="direct", **_PAIRS),
)
_GATED = (
    *_tiles("16x128 32x128", 1, 2, 4, 8, **_SWAPPED),
    *_tiles("16x256", 1, 2, 4, **_SWAPPED),
    *_tiles("64x256", **_SWAPPED),
    *_tiles("64x64 64x112 64x128 64x224 128x64 128x112 128x224"),
    *_tiles("64x96 64x128 128x96 128x128", 2),
    *_tiles("64x128 128x64 128x96 128x128 128x224 192x96 192x128 192x160 256x192", **_PAIRS),
    *_tiles("128x128 128x208 192x112 192x128", **_ROW_PAIRS, **_PINGPONG),
    *_tiles("176x128", **_ROW_PAIRS, **_PINGPONG, **_SWAPPED),
    *_tiles("128x224 192x160 192x192", **_PAIRS, **_LARGE),
    *_tiles("128x192", **_PAIRS, **_BALANCED, **_PINGPONG),
    *_tiles("192x128", **_ROW_PAIRS, **_LARGE_PINGPONG),
    *_tiles("176x128", **_ROW_PAIRS, **_SWAPPED, **_LARGE_PINGPONG),
)
_FP8_BLOCK = (
    *_tiles("16x64", 2, stages=17, **_SWAPPED),
    *_tiles("16x64 32x64", 3, 6, **_SWAPPED),
    *_tiles("16x128 64x128", 4, 8, **_SWAPPED),
    *_tiles("64x32 64x48 64x112 64x224 128x32 128x48 128x112 128x224"),
    *_tiles("128x64 128x128 192x128", 2),
    *_tiles("64x64", 4),
    *_tiles("128x64 128x96 128x144 128x160 128x176 128x224 192x64 192x96 192x112 192x128", **_PAIRS),
    *_tiles("192x128 256x128", **_ROW_PAIRS),
    # One more stage leaves no room to copy scales ahead.
    *_tiles("128x96", stages=6, **_PAIRS),
    *_tiles("128x192", stages=4, **_PAIRS),
    *_tiles("128x192", stages=4, **_ROW_PAIRS, **_WIDE),
    *_tiles("128x192", stages=4, **_PAIRS, **_BALANCED, **_WIDE),
    *_tiles("128x112", **_PAIRS, **_WIDE),
    *_tiles("128x256", **_ROW_PAIRS, **_BALANCED),
    *_tiles("128x256", stages=3, **_PAIRS, **_BALANCED, **_WIDE),  # the whole tile has buffers, which suits a short K
    *_tiles("128x224 192x128", **_PAIRS, **_BALANCED),
    *_tiles("128x224 192x128 256x128", **_ROW_PAIRS, **_BALANCED),
)
_FP8 = (*_FP8_BLOCK, *_tiles("176x128", **_PAIRS, **_SWAPPED))
_FP8_FAST = (
    *_tiles("16x64", 2, stages=17, **_SWAPPED),
    *_tiles("16x64", 4, 6, **_SWAPPED),
    *_tiles("16x128", 4, 8, **_SWAPPED),
    *_tiles("64x48 64x112 128x224"),
    *_tiles("64x64 64x128 128x64 128x96 128x224 192x96", **_PAIRS),
    *_tiles("96x128 176x128 176x192", **_PAIRS, **_SWAPPED),
    *_tiles("128x176", **_PAIRS, **_PINGPONG),
    *_tiles("256x192", **_ROW_PAIRS),
    *_tiles("176x128 176x192", **_PAIRS, **_SWAPPED, **_LARGE),
    *_tiles("128x176 128x192", **_PAIRS, **_LARGE_PINGPONG),
    *_tiles("192x192", **_PAIRS, **_LARGE),
)
_FP8_GATED = (
    *_tiles("16x128 32x128", 2, 8, **_SWAPPED),
    *_tiles("16x128", **_SWAPPED),
    *_tiles("16x256", 4, **_SWAPPED),
    *_tiles("64x224 128x128 128x224"),
    *_tiles("128x224 192x128", **_PAIRS),
    *_tiles("192x128", **_PAIRS, **_BALANCED),
)
_QUANTISED = _tiles("64x256", 4)
_QUANTISED_SWAPPED = _tiles("16x128 16x256 32x256 64x256", **_SWAPPED)
# For a concatenated gate whose half is no multiple of 128, so that the up half straddles blocks of B's scales.
_STRADDLING = (*_tiles("128x256", scale_granule=16), *_tiles("32x256", scale_granule=16, **_SWAPPED))

# Up to a few hundred rows an expert, tokens take the MMA's narrow side, so that a tile is about one group.
# Long groups end in tiles of unequal cost, which the dynamic scheduler evens out.
_EXPERTS = (
    *_tiles("16x128 32x256 80x128 96x256 144x256", **_SWAPPED),
    *_tiles("16x128", tile_k=128, **_SWAPPED),
    *_tiles("16x128", **_DYNAMIC, **_SWAPPED),
    *_tiles("144x128", **_PAIRS, **_PINGPONG, **_SWAPPED),
    *_tiles("176x128", **_ROW_PAIRS, **_PINGPONG, **_SWAPPED),
    *_tiles("128x256", **_ROW_PAIRS, **_DYNAMIC),
)
_GATHERED = (
    *_tiles("16x128 32x256 48x256 96x256 144x256", **_SWAPPED),
    *_tiles("144x256", **_PAIRS, **_DYNAMIC, **_SWAPPED),
    *_tiles("128x256", **_DYNAMIC),
)
_FP8_EXPERTS = (
    *_tiles("16x128 32x256 48x256 96x128", **_SWAPPED),
    *_tiles("16x128", stages=12, **_SWAPPED),
    *_tiles("32x128", **_DYNAMIC, **_SWAPPED),
    *_tiles("128x192 128x256", **_DYNAMIC),
    *_tiles("128x192 128x256", **_ROW_PAIRS, **_DYNAMIC),
    *_tiles("128x192", stages=4, **_DYNAMIC),
    *_tiles("128x192", stages=4, **_ROW_PAIRS, **_DYNAMIC),
)
_FP8_GATHERED = (*_tiles("16x128 32x256 48x256 96x256", **_SWAPPED), *_tiles("128x256", **_DYNAMIC))
_MASKED = _tiles("16x128 48x256 96x256", **_SWAPPED)


def candidates(problem: Problem) -> list[Options]:
    """Some may be illegal for the op."""
    straddles = problem.outputs[0].quantised and problem.scaling == "block" and problem.b.pairing == "concat"
    schedules = [*_of_kind(problem), *_STRADDLING * straddles]
    if can_store_wide(problem):
        return schedules
    return [{**each} | {"store": "plain"} if each.get("store") in ("wide", "deferred") else each for each in schedules]


def _of_kind(problem: Problem) -> list[Options]:
    if problem.masked:
        return _MASKED[:2] if problem.fp8 else _MASKED
    if problem.gather:
        return list(_FP8_GATHERED if problem.fp8 else _GATHERED)
    if problem.grouped:
        return list(_FP8_EXPERTS if problem.fp8 else _EXPERTS)
    if any(output.quantised for output in problem.outputs):
        return [*_QUANTISED, *_QUANTISED_SWAPPED]
    if problem.epilogue.paired_acc:
        return list(_FP8_GATED if problem.fp8 else _GATED)
    if problem.fp8:
        return list(_FP8_FAST if problem.fast_accum else _FP8_BLOCK if problem.scaling == "block" else _FP8)
    return [*_DECODE, *_ONE_WAVE, *_WAVES, *_EARLIER_PLAIN, *_UNALIGNED * (not problem.tiles)]

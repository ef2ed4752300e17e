"""A formula for the nanoseconds that a plan takes, by which an untuned call picks its variant."""

from quackc.families.gemm.plan import Plan


def cost_formula(plan: Plan) -> str:
    area = plan.rows.extent * plan.columns.extent
    loaded = sum(feed.extent / feed.sharers for feed in plan.feeds)
    step = round(max(area / 50, loaded * 2.2) * plan.tile_k / 64 * (3 if plan.schedule == "general" else 1))
    waves = f"ceil_div(work_items, max(sm_count // {plan.cluster}, 1))"
    return f"{waves} * (ceil_div(k, {plan.tile_k}) * {step} + {area // 40})"

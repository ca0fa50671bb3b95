"""What `Auto` can afford on a defense that is costly to call.

Costs are in gradients of the defense's inner network on one image, as `Surrogate.cost` is. Work is
counted and not timed, so that runs repeat exactly.
"""

from jaxdef.attacks.auto import Auto

# By effort, what one pass may cost for one image, for each of `Auto.steps`.
_COST_PER_STEP = {"quick": 5, "standard": 30, "thorough": 300}
# By effort, what all the queries for one image may cost.
_COST_OF_QUERIES = {"quick": 12_000, "standard": 12_000, "thorough": 120_000}


def cost_per_pass(auto: Auto) -> float:
    """What one pass may cost for one image."""
    return _COST_PER_STEP[auto.effort] * auto.steps


def within_budget(auto: Auto, call_cost: float) -> Auto:
    """`auto` with fewer steps and queries, if each call of the model costs so much.

    The queries for an image may cost more if the user has asked for more than the default.
    """
    steps = min(auto.steps, max(int(cost_per_pass(auto) / (2 * call_cost)), 1))
    affordable = _COST_OF_QUERIES[auto.effort] / call_cost * max(auto.queries / Auto.queries, 1)
    return auto.replace(steps=steps, queries=min(auto.queries, max(int(affordable), 25)))

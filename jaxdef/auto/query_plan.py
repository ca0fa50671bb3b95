# TRANSITION
# ruff: noqa
# mypy: ignore-errors
from jaxdef.auto import plan
from jaxdef.auto.probe import Findings as Access

apart_queries = plan.weaker_attacker_queries


def attacks_with_sources(shape, scores, queries, effort):
    return plan.attacks_with_sources(plan.Auto(queries=queries, effort=effort), shape, scores)

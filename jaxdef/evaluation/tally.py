# TRANSITION
# ruff: noqa
from jaxdef.evaluation.chunk_results import columns_of, join_outcomes as joined

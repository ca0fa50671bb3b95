"""Forwards to the modules that replace this one."""

# ruff: noqa
from jaxdef.adapters.model_records import (
    Shape,
    TRAINED_MODULE,
    is_users_model,
    holds_users_model,
    black_boxes,
    probe_scores,
    source_of_draws,
    weight_arrays,
    weight_norms,
    values_read,
    black_box_versions,
    ModelRecorder,
)
from jaxdef.adapters.model_matching import ModelMatcher as Filling

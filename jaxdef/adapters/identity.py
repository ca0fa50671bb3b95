"""Forwards to the modules that replace this one."""

# ruff: noqa
from jaxdef.adapters.refresh import (
    Shape,
    is_users_class,
    refresh_function,
    refresh_model,
    editable_parts,
    refresh_attack,
    refresh_any,
)
from jaxdef.adapters.behaviour import Behaviour
from jaxdef.adapters.behaviour import behaviours_in

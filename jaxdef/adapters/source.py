"""Forwards to the modules that replace this one."""

# ruff: noqa
from jaxdef.loading.specs import (
    names_a_function,
    name_of_function,
    is_meant_for,
    open_attack,
    open_threat,
    open_defense,
)
from jaxdef.loading.user_files import call_factory

"""Forwards to the modules that replace this one."""

# ruff: noqa
from jaxdef.loading.datasets import DataOptions, load_data

"""Forwards to the modules that replace this one."""

# ruff: noqa
from jaxdef.storage.cache.stages import Stages
import sys

sys.modules[__name__] = sys.modules["jaxdef.storage.cache.stages"]

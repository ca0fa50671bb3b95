"""Forwards to the modules that replace this one."""

# ruff: noqa
from jaxdef.storage.cache.journal import Arrays, BETWEEN_SAVES, BETWEEN_ENDS, journals_in, Journal
import sys

sys.modules[__name__] = sys.modules["jaxdef.storage.cache.journal"]

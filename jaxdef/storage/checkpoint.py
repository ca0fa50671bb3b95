"""Forwards to the modules that replace this one."""

# ruff: noqa
from jaxdef.storage.checkpoints.folder import (
    FORMAT_VERSION,
    MANIFEST,
    Encoded,
    write_encoded,
    naming_damage,
    read_encoded,
)
from jaxdef.adapters.checkpoints import read_checkpoint
from jaxdef.adapters.checkpoints import write_checkpoint

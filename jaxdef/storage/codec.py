"""Forwards to the modules that replace this one."""

# ruff: noqa
from jaxdef.storage.checkpoints.codec import (
    Arrays,
    Hook,
    is_key,
    class_when_loaded,
    cannot_be_saved,
    encode,
    decode,
    format_of,
    may_hold_secrets,
)

"""Forwards to the modules that replace this one."""

# ruff: noqa
from jaxdef.storage.fingerprints.contents import (
    UnidentifiedError,
    ChoosesFingerprint,
    is_from,
    is_module,
    linen_fields,
    contents_of,
)

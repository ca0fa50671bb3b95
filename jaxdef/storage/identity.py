"""Forwards to the modules that replace this one."""

# ruff: noqa
from jaxdef.storage.fingerprints.objects import PROTOCOL_PACKAGES, Owner, Identity

"""Forwards to the modules that replace this one."""

# ruff: noqa
from jaxdef.storage.fingerprints.digests import (
    digest_of_text,
    digest_of_array,
    sha256_of_file,
    digest_of_file,
    is_library_file,
    is_installed,
    digest_of_package,
)

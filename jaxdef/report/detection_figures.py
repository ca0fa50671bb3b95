"""Moved to `jaxdef.studies.detection`."""

DOMAINS = "pixel", "amplitude", "phase"

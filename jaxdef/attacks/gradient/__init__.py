"""Attacks that differentiate the defense."""

"""Attacks that only ask."""

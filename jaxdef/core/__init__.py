"""The types that every other package builds on."""

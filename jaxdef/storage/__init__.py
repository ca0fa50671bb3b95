"""Checkpoints, and the cache of finished stages."""

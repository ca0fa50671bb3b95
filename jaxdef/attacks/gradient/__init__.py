"""Attacks that differentiate the defense, each written for one image.

The engine calls `step` once for each gradient. What a paper writes as nested loops is therefore a
state with counters here, and a branch is a `select` between two states that are both computed.
"""

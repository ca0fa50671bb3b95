"""Attacks that only query the defense, each written for one image.

An attack never holds the model. The engine calls `ask` for one query and `tell` with its answer, so
what a paper writes as nested loops is a state with phases and counters here. A branch is a `select`
between two states that are both computed.
"""

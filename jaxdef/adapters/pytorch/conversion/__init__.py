"""Runs a recorded `Graph` in JAX. This package does not import PyTorch.

`operators` has a JAX rule for each ATen operator, and `interpreter` applies them to a graph.
`rounding` makes the arithmetic before a hard step round exactly as PyTorch's does.
`compiled_module` wraps the result as a defense.
"""

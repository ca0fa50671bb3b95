"""Rewrites of the graph. Each takes a graph's output nodes, and returns those of a new graph.

`jaxdef.compiler` describes them in order, and `jaxdef.compiler.program` runs them.
"""

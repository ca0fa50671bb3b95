"""Questions about a jaxpr that change nothing in it, and need no graph.

Callers ask them to decide how to use the compiler: `cost` helps to size batches and loops, and
`hard_steps` finds the models whose compiled form has to be checked first.
"""

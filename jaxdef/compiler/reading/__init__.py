"""The compiler's front end, which turns a jaxpr into a graph.

`reader` has a rule for each primitive that the passes understand. `layers` holds the rules for
convolutions, products and pools, and `random_bits` that for random draws. All work on the `View`s
of `views`, which choose each array's layout.
"""

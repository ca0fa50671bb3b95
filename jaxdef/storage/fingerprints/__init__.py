"""Digests that tell whether a value, a piece of code or a model has changed.

There are three ways to fingerprint something:

- `objects` hashes any live Python object: its values, and a user's code that it can reach. It is
  helped by `contents` (what an object consists of) and `bytecode` (what a function refers to).
- `sources` hashes jaxdef's own modules, from their files.
- `traces` hashes what a JAX function computes. `stale_traces` uses that to clear JAX's caches
  after a user has edited a function that JAX has already compiled.

`digests` has the SHA-256 helpers that they share.
"""

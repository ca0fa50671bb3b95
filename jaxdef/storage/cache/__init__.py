"""The stage cache, which lets a stopped or repeated run skip the work that it has finished.

A stage is one named computation, such as training a network or attacking a chunk of images.

- `stages` runs a stage or reuses its stored result. It is the way in.
- `keys` names a stage by a digest of its inputs and code.
- `entry` loads, computes and saves one stage's result.
- `store` reads and writes the stages' folders.
- `placeholders` stands in for a user's objects inside a stored result.
- `journal` saves progress inside a stage that has not finished.
"""

"""Everything that jaxdef keeps on disk.

- `checkpoints`: the format in which a tree of classes and arrays is saved.
- `fingerprints`: digests of objects, code and traces, which tell whether something has changed.
- `cache`: finished stages of a run, each stored as a checkpoint under a fingerprint of its inputs.
- `runs`: the folder that holds a run's results, beside its cache.

Nothing here computes a result, so an edit to this package invalidates no cached stage.
"""

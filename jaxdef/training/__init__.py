"""Training: one loop, and the trainers that it runs.

A `Trainer` says what to train: its first variables, its loss, and what to make of the result. A
`Recipe` says how. `loop.fit` takes both, and handles augmentation, devices and resuming. Besides
the trainers here, several defenses and detectors define their own.
"""

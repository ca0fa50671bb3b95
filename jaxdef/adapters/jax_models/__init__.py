"""Makes defenses of the models of JAX's neural-network libraries, as their users hold them.

- `from_flax`, `from_equinox`, `from_haiku` and `from_keras` each turn one library's model into a
  `KeyedClassifier` (`keyed`) in evaluation mode. `keras_files` opens a `.keras` file.
- `input_forms` finds whether a model takes a batch or one image, and in which layout.
- `arguments` fills in the other arguments of a model's call, such as `is_training`.
- `flax_modules` is one interface to linen and NNX, which training and checkpoints use too.

A library is imported only once the user has passed one of its models.
"""

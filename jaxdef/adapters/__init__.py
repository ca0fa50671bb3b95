"""Turns a user's model, whatever it is written in, into a `Defense`, and keeps track of it.

- Converting: `conversion` has `as_defense`, the way in. `pytorch`, `jax_models`, `onnx`, `named`
  and `black_box`, with its `retries`, handle one kind of model each. `hosted` is what the models
  that run outside JAX share, and `search_copies` gives the JAX forms of those that have one.
- Fitting it to the data: `access` finds what it takes and gives, `channels` chooses gray or colour,
  and `normalisation` puts a normalisation in front of it.
- Better gradients for a search: `logits` looks behind a final softmax, and `detached` through
  `stop_gradient`.
- Noticing that it has changed: `refresh` within a process, and `behaviour` between runs.
- Checkpoints that mention it: `checkpoints`, with `model_records` and `model_matching`.
"""

from jaxdef.adapters.conversion import Function, Model, adopt_modules, as_defense, misplaced_module

__all__ = ["Function", "Model", "adopt_modules", "as_defense", "misplaced_module"]

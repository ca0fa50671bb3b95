"""The neural networks that jaxdef trains, written in Flax linen.

- `network` names the built-in classifiers, which are in `plain`, `residual`, `fast` and
  `transformer`, and are built from `layers`. A `Blueprint` is one before training, and a `Network`
  is one after it, as a pure function with BatchNorm folded into its weights.
- `custom` gives a user's own Flax module the same interface, and lets a trained one be saved.
  `pretrained` starts a built-in one from trained weights.
- `vae`, `denoiser` and `mlp` are parts of detectors, and `glow` is part of CG-Attack.

linen names unnamed layers in the order in which they are created, and checkpoints store those
names. So reordering the layers of a module makes its checkpoints unreadable.
"""

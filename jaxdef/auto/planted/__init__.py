"""The attack's own test: plant breaks in the user's model, and see whether the attack finds them.

This is the binarisation test of Zimmermann, Brendel, Tramèr and Carlini, "Increasing Confidence in
Adversarial Robustness Evaluations", 2022. The classifier's last linear layer is replaced by one
with two classes. Class 0 has an image and random points within the radius, and class 1 has one
corner of that ball. The defense and all other layers stay, so whatever hides a real break from the
attack also hides this one.

- `run` draws the points, verifies the planted breaks, and runs the attack.
- `readout` fits the new layer to features that were taken through the defense.
- `in_jax` and `in_pytorch` read those features, and put the new layer in the old one's place.

`jaxdef.search.conclusive` draws the conclusion. docs/checks.md lists our changes to the method.
"""

from jaxdef.auto.planted.run import rehearse_attack_test, run_attack_test

__all__ = ["rehearse_attack_test", "run_attack_test"]

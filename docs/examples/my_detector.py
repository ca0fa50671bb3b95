"""A detector that suspects a noisy background, and an attack that knows of it."""

import jax.numpy as jnp

import jaxdef
from jaxdef import Linf, attacks, defenses


class BrightCorners(jaxdef.Detector, saved_as="bright-corners"):
    def __call__(self, key, images):
        corners = jnp.array([0, 1, 2, -3, -2, -1])
        return images[:, corners][:, :, corners].mean((1, 2, 3))  # Higher is more suspect.


def build():
    data = jaxdef.load_data("sample")
    train, held_out = data.train[:2000], data.train[-500:]
    network = jaxdef.train(train.pixels, train.labels, recipe=jaxdef.Recipe(epochs=2))
    return defenses.Guard.calibrated(network, BrightCorners(), held_out.pixels, false_alarms=0.2)


if __name__ == "__main__":
    guard, test = build(), jaxdef.load_data("sample").test[:16]
    unaware, aware = (
        jaxdef.run(attack, guard, test.pixels, test.labels, Linf(0.1))
        for attack in (attacks.PGD(), attacks.Adaptive(base=attacks.PGD(), gates="orthogonal"))
    )
    print(f"wrong and accepted: {unaware.wrong.mean():.0%} unaware, {aware.wrong.mean():.0%} aware")

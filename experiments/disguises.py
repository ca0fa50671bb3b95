"""A weak network behind defenses that only hide its gradient: plain PGD beside `auto`."""

import warnings

import jax
import jax.numpy as jnp
import tyro
from jax import Array

import jaxdef
from jaxdef import attacks, defenses


class Noise(jaxdef.Transform):
    def __call__(self, key: Array, images: Array) -> Array:
        return images + 0.1 * jax.random.normal(key, images.shape)


class Rounding(jaxdef.Transform):
    def __call__(self, key: Array, images: Array) -> Array:
        return jnp.round(images * 15) / 15


def main(eps: float = 0.2, images: int = 256) -> None:
    warnings.simplefilter("ignore", jaxdef.EvaluationWarning)
    data = jaxdef.load_data("sample")
    network = jaxdef.train(data.train.pixels, data.train.labels, recipe=jaxdef.Recipe(epochs=4))
    models = {
        "bare": network,
        "rounding": defenses.Preprocess(Rounding(), network),
        "noise": defenses.Preprocess(Noise(), network),
        "threshold": defenses.Threshold(network, 0.95),
    }
    test = data.test[:images]
    print("defense,attack,clean,correct,wrong,abstained")
    for name, model in models.items():
        for attack in (attacks.PGD(), attacks.Auto()):
            found = jaxdef.run(attack, model, test.pixels, test.labels, jaxdef.Linf(eps))
            hits = (
                found.clean_prediction == found.label,
                found.correct,
                found.wrong,
                found.abstained,
            )
            print(name, type(attack).__name__, *(f"{x.mean():.3f}" for x in hits), sep=",")


if __name__ == "__main__":
    tyro.cli(main)

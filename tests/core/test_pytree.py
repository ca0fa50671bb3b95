import jax
import numpy as np

import jaxdef
from jaxdef import defenses


class Tint(jaxdef.Transform):
    colour: np.ndarray
    size: int = jaxdef.static(default=3)


def test_printing_counts_weights_and_shows_settings(network):
    count = sum(x.size for x in jax.tree.leaves(network.params))
    text = repr(defenses.Vote([defenses.Threshold(network, 0.5), network], threshold=1))
    assert text.count(f"params=<{count:,} values>") == 2 and len(text) < 1000
    assert "0.5" in text and "threshold=1" in text
    assert repr(Tint(np.arange(3))) == "Tint(colour=array([0, 1, 2]), size=3)"

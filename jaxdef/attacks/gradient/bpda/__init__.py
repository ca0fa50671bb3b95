"""Surrogate gradients for a defense's hard steps (BPDA; Athalye et al., 2018).

The defense is traced, and its program is run again with the same values but these derivatives:

    rounding, signs, casts to integers, callbacks that keep the shape    the identity
    a comparison that becomes a number, other than a mask                that of the difference
    a one-hot code of levels                                             its central difference
    arithmetic on integers                                               that of the same on floats
    a look-up in a fixed table of levels                                 the table's mean slope
    an argmax, top-k or argsort that becomes one-hot, a rank or a row    a softmax's
    a `while_loop`, which JAX cannot differentiate in reverse            that of the steps it took
    a custom derivative that does worse than the forward pass's own      the forward pass's
    `stop_gradient`, if it cuts every path to the image                  the identity

The rules also apply inside `scan`, `while_loop`, `cond`, `checkpoint` and custom derivatives.

- `values`: an array of the program, with what it needs to get a surrogate derivative.
- `steps`: the rules for rounding, comparisons, arithmetic on integers, and callbacks.
- `choices`: the rules for indices that come from an argmax or a sort.
- `control_flow`: loops and branches. `reversible_while` gives a `while_loop` a reverse derivative.
- `custom`: chooses between a custom derivative and the forward pass's own.
- `interpreter`: runs a defense under all of these.
"""

from jaxdef.attacks.gradient.bpda.interpreter import has_hard_steps, with_surrogate_gradients
from jaxdef.core.straight_through import with_gradient_of

__all__ = ["has_hard_steps", "with_gradient_of", "with_surrogate_gradients"]

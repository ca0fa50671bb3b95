"""The bridge: JAX programs call the user's own module, in PyTorch, through host callbacks.

It gives every verdict, and also serves the search if the module cannot be compiled.

- `callback` is the JAX side: a function with a custom VJP, which calls the `Bridge` of `runner`.
- `probing` finds out, once for each shape of input, how the module has to be called.
- `calling` and `flags` set PyTorch's state for one call, and put it back afterwards.
- `batched_draws` lets a module that adds noise take many lanes in one call, with the same answers.
- `memory` splits a batch that does not fit, and `dlpack` keeps arrays on a shared GPU.
- `logits` is a variant for the search only, which skips a final softmax. `mending` has others.

The module runs in evaluation mode, through its own `.eval()`, and no weight gets a gradient. Inputs
take the device and dtype of its first floating-point parameter or buffer. A module that draws
random numbers is called for one lane at a time, under that lane's own seed. That seeds the global
generators of PyTorch, NumPy and Python.

Without a GPU, the tests take the same paths on a CPU.
"""

from jaxdef.adapters.pytorch.bridge.runner import Bridge

__all__ = ["Bridge"]

"""Turns a traced JAX program into a faster one that computes the same values, up to rounding.

An attack calls one model thousands of times with the same weights. So the compiler takes one whole
step of the attack, after `grad` and `vmap`, moves all the work that depends only on the weights out
of it, and on x86-64 CPUs replaces its layers by generated kernels. As it sees only a jaxpr, it
serves any model, attack or defense. Only the search runs compiled: verdicts come from the model as
it was given.

Entry points
------------

The rest of jaxdef imports only these names, and only from here.

- `optimised` is like `jit`. `program_for` gives the underlying `Program`, for callers that put it
  inside a `jit` of their own.
- `until_finished` is a `while_loop` whose body is compiled, even inside a user's `jit` or `vmap`.
- `run_training_step` compiles a step that takes gradients for the weights.
- `saved` is a `jit` whose executables are kept on disk, and `remembered` keeps what a function has
  learnt from a trace. `key_of` names such an entry, if `is_own_code` holds (`saving`).
- `estimate_flops`, `operations` and `has_hard_steps_between_layers` inspect a jaxpr (`analysis`).
- `type_of` gives the abstract value to trace with, and `has_cpu_kernels` says if kernels are used.
  `has_bfloat16_kernels` says if a program is quicker with the option `bfloat16`.

The pipeline
------------

`program.py` runs these stages in order. Steps 1 to 3 and 9 run on every backend. Steps 4 to 8 run
only where there are kernels: Linux on x86-64 with AVX2 or AVX-512.

1. `reading` turns the jaxpr into a graph (`graph.py`) of typed operations (`ops.py`). It defers
   transposes, so that feature maps stay channels-last however the model was written.
2. `passes.simplify` drops operations that change nothing, and `passes.factor_gradients` lets an
   activation save one array for its derivative, not three.
3. `passes.fold_normalisation` folds BatchNorm and other per-channel scales into the weights.
4. `passes.unused_tokens` runs a transformer's last layers only on the tokens that its head reads.
   `passes.attention_operands` lets attention read its queries, keys and values in place.
   `passes.gathers` turns each run of rolls, transposes and pads into one copy, and
   `passes.pixel_sums` computes all the sums over one map's pixels in a single pass.
5. `passes.few_channels` reshapes layers that produce an image's few channels, to fill the vectors.
6. `passes.grouping` joins each layer with the elementwise operations that follow it, and makes a
   group of each LayerNorm, softmax and gate. `passes.fusion` and
   `passes.lowering` turn each group into a call of one of the `kernels`. With the option
   `bfloat16`, the products round their factors, and `passes.bfloat16_maps` rounds the maps.
   Gradients are then multiplied in bytes, but for those that `passes.heads` spares.
7. `passes.image_arithmetic` gives the attack's own arithmetic on images to a few more kernels,
   and `passes.flatten_images` flattens what is left of it for XLA.
8. `passes.in_place` lets a kernel write its result over an operand that is no longer needed.
9. `precompute` evaluates what depends only on the weights, such as the packed weights. The rest of
   the graph is replayed as JAX operations and kernel calls, inside the caller's `jit`.

Limits
------

- XLA runs whatever the kernels cannot: layers inside `scan`, `while_loop` or `cond`, convolutions
  in one or three dimensions, types other than float32, and all that `limits.py` rejects. So a
  model that casts to bfloat16 itself is slower than one in float32.
- A rewritten layer differs from XLA's by up to about 1e-5 of its largest output, or 1e-2 in
  bfloat16, or a few times that for a gradient in bytes. The batch size may change which kernel
  runs, and so the last digits of a gradient. It changes no random draw.
- Packed weights take up to eight times the model's own memory: 1.2 GB for WideResNet-28-10.
"""

from jaxdef.compiler.analysis.cost import estimate_flops, operations
from jaxdef.compiler.analysis.hard_steps import has_hard_steps_between_layers
from jaxdef.compiler.kernels.machine import has_bfloat16_kernels, has_cpu_kernels
from jaxdef.compiler.lookup import optimised, program_for
from jaxdef.compiler.program import Program, run_training_step, type_of
from jaxdef.compiler.saving.executables import saved
from jaxdef.compiler.saving.keys import is_own_code, key_of, remembered
from jaxdef.compiler.while_loop import until_finished

__all__ = [
    "Program",
    "estimate_flops",
    "has_bfloat16_kernels",
    "has_cpu_kernels",
    "has_hard_steps_between_layers",
    "is_own_code",
    "key_of",
    "operations",
    "optimised",
    "program_for",
    "remembered",
    "run_training_step",
    "saved",
    "type_of",
    "until_finished",
]

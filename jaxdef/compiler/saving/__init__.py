"""Keeps compiled programs between runs, in the files of `core.runtime.disk_cache`.

How much a later process is spared depends on whose code the program comes from:

- If it is all jaxdef's, as it is for a built-in attack on a built-in network or a recorded PyTorch
  module, `keys` can name the program from its arguments alone. Nothing is traced. The process loads
  the steps that prepare the weights (`recipes`), and the machine code (`executables`).
- A user's code may read anything, so it is traced and rewritten in every process. The executable is
  then found by the text of the program that XLA would compile.
- A program that calls back into Python is not kept.

No entry holds weights or images. All of this applies to a single CPU device.

Code that is traced must therefore depend only on its arguments and on what `keys.key_of` adds. An
operation on fixed nodes should hold only functions that can be pickled, or its program is traced
again in every process.
"""

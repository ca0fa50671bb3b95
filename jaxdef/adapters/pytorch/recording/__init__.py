"""Watches a real forward pass, and writes down the ATen operators that it applies to the image.

`recorder` intercepts each operator and builds the nodes of a `Graph`, with help from `aten`, which
knows the operators' quirks. `tracing` runs the recorder on a module, and refuses the module if one
recording could not stand for every call. `skipping` spares a recording most of its arithmetic.
Nothing here depends on how the operators are converted: the caller only names the ones that it
supports.

`torch.export` is not used because it is slow: for a CIFAR ResNet-56 on a CPU it takes about 4 s
with its imports, where the two recordings take about 0.2 s.
"""

"""Kernels for x86-64 CPUs, generated at run time and called from XLA's programs.

They are written in LLVM's intermediate representation (IR) through a small Python builder, and
llvmlite compiles them for the host's vector unit. That takes about ten milliseconds for each
kind, and needs no C compiler. They run on XLA's own threads. Their sums are float32, and with
`Machine.bfloat16` their factors and maps may be bfloat16. The package knows nothing of the
compiler's graph: `passes.lowering` connects the two.

A kernel call has these parts:

1. Each kernel's module has a `plan` function, which runs in Python for one layer's shape. It
   returns a `Plan`: the work cut into tasks, an index table, and a way to pack the weights.
2. The driver is the generated function that does one task. Sizes reach it as data, so layers of
   different shapes share it. It leaves each tile of its result in scratch memory.
3. The epilogue is a second generated function, which the driver calls on each tile. It applies the
   elementwise operations that follow the layer, from `functions`, and writes the outputs.
4. `runtime` registers the pair with XLA as a custom call, and shares the tasks among the threads.

The kernels are:

- `direct`: any convolution or dense layer, as a matrix product with packed weights. `narrow_groups`
  lets its tiles span several groups.
- `quantised`: their input gradients, in 8-bit integers, where a search uses bfloat16.
- `winograd`: 3×3 convolutions at stride 1. `autotune` chooses among these three.
- `depthwise`: depthwise convolutions and their gradients.
- `pooling`: pools and their gradients.
- `batched_matmul`: the products of attention and its softmax, with no transposes.
- `concatenation`: joining channels, as in a DenseNet.
- `gather`: rolls, shuffles into windows, and other moves of whole rows of channels.
- `elementwise`: an epilogue alone, for LayerNorm, softmax, gates, global pools and BatchNorm.
- `weight_gradient`: training's weight gradients.
- `per_image`: an attack's own steps, norms and bisections, on one image after another.
- `threefry`: JAX's random draws, bit for bit.

They are built from `llvm_builder`, `machine` and `tiles`, and compiled by `libraries`. When reading
one, remember that its Python runs once, to emit IR: `with code.loop(...)` emits a loop, while a
Python `for` or `if` unrolls or specialises the code. Sizes and strides count elements unless they
are said to be bytes.

The tests run each kernel on random layers, with unreadable pages around each buffer, and compare it
with XLA. To try more seeds, run `python -m tests.compiler.fuzz 0 1000`.
"""

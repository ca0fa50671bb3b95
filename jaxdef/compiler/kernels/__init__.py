"""Kernels for x86-64 CPUs, generated for the host's vector unit and called from XLA's programs."""

"""Kernels for programs with reductions, and the generated code that launches them."""

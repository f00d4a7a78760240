"""Elementary functions (exp, log, erf, sin, ...) that are built from the IR's primitive operations.

Each function maps nodes to nodes, and picks its polynomial by the graph's `Precision`. A binade is
the interval between two consecutive powers of two. A figure in ULP is the largest error over all
float32 inputs, measured by kernels/tools/sweep_accuracy.py.
"""

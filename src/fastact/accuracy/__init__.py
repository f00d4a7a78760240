"""Measure the kernels' errors against references that share no code with them.

This package requires the `accuracy` extra: SciPy, mpmath and ml_dtypes.
"""

"""The activations and their derivatives, written once for all back ends and dtypes.

An upper-case name is a `CompositeOp` (ir/composite.py). The functions that it is made of map nodes
to nodes, and are arranged so that nothing cancels or overflows before the result does.
"""

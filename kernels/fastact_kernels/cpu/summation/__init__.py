"""Gradients that are summed to the shape of an operand, in the pass that computes their terms."""

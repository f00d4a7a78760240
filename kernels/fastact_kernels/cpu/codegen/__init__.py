"""Lower IR graphs, loads and stores to SIMD instructions."""

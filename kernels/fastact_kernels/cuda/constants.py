"""Constants that the templates and the launch code share. Every CUDA module defines them."""

WARP = 32
VECTOR_BYTES = 16  # the widest load or store
ELEMENTWISE_THREADS = 128  # per block
MAX_PARAMS_BYTES = 4096  # CUDA's limit on a kernel's parameters

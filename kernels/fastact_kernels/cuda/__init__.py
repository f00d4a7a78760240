"""The CUDA back end: renders a program as C++, inside the loops of templates/, and launches it.

CuPy compiles the source with NVRTC. Launch code is generated LLVM IR that calls the CUDA driver.
"""

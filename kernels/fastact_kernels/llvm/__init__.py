"""Generate native functions from Python with llvmlite, compile them and call them."""

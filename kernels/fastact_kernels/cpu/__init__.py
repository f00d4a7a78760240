"""The CPU back end: it emits explicit LLVM vector code, and compiles that for the host."""

"""The planner: generated code that turns a call's shapes, strides and scalars into kernel launches.

One planner serves Python and `@njit` callers, on the CPU and on GPUs. It runs in every call.

    plan          the execution plan, as Python builds it; defines the terms used here
    abi           the structs that Python, the planner and the back ends share
    scalars       round scalar arguments to the compute dtype, and check their guards
    views         split arrays into chunks, add new axes, and check guards on shapes
    broadcast     broadcast the inputs, and compute the outputs' shapes and strides
    overlap       detect an output that overlaps another operand in memory
    launch        coalesce axes, and call each kernel's launcher
    binding       bind a Python call's arguments, and compute its dispatch key
    entry         look up that key, allocate the outputs, and run the steps above
    array_reader  read the address and layout of a tensor or a CuPy array
    dlpack        the part of that which uses DLPack's table of C functions
    guarded_call  check that the Python state that a fused function read is unchanged
"""

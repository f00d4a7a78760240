"""The slow path: how a call with a new dispatch key is validated and gets its kernels.

In the order in which a call passes through them:

    function         the callable that users see
    dispatcher       runs the stages below, compiles the plan, and adds it to the planner's cache
    validation       converts the arguments, or raises
    shape_inference  computes the outputs' shapes
    specialization   extracts the dtypes and broadcast pattern that the kernels depend on
    lowering         builds the execution plan: differentiates, and assigns outputs to kernels
"""

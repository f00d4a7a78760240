"""fastact's private compiler: the IR, the math library and the back ends.

Each package imports only earlier ones: ir, math, composites, llvm, runtime, cpu, cuda.
"""

import time

IMPORT_TIME_NS = time.time_ns()  # a source file that changes later may not be the code that runs

"""Lower a traced op and its specialization to an execution plan.

builder     collects the buffers and scalars, and builds each output's expression
schedule    assigns those expressions to kernels
batch_sums  adds the kernels of a reduced loss
"""

from fastact_kernels.runtime.plan import ExecutionPlan

from ..._frontend.schema import TracedOp
from ..specialization import Specialization
from .batch_sums import schedule_with_batch_sums
from .builder import PlanBuilder, build_output_bindings


def build_plan(traced_op: TracedOp, specialization: Specialization) -> ExecutionPlan:
    builder = PlanBuilder(traced_op, specialization)
    return builder.finish(schedule_with_batch_sums(builder, build_output_bindings(builder)))

"""Op definitions and schemas, and the tracer that turns a Python body into a graph."""

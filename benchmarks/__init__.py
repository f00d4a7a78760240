"""Benchmarks of fastact. `python -m benchmarks` lists the suites; see docs/benchmarking.md."""

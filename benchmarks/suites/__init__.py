"""The benchmark suites. `SUITES` in `benchmarks/__main__.py` registers them."""

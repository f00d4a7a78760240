"""Complete programs with and without fastact. Each is registered as a benchmark suite."""

"""All that tests and benchmarks import. No test module imports another."""

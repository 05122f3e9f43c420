"""`make gpu-check`: the tests and the benchmark that need a real GPU."""

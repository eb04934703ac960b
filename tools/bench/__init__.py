"""Benchmarks that run rlshm and its peers side by side."""

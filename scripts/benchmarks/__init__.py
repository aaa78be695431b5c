"""Benchmarks. Run them with scripts/benchmark."""

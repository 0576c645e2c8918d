"""Benchmarks: a bundle beside its eager programs, and a server under load."""

"""The build: export, compilation, verification and benchmarks."""

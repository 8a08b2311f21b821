"""Comparisons with eager PyTorch, and benchmarks."""

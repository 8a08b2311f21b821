"""Importing this registers every case. Each module holds one family of ops."""

from . import convolution, elementwise, indexing, layout, matmul, normalization, programs, reductions  # noqa: F401

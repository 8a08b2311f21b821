"""Keeps PyTorch's threads off the cores while compiled code runs on them."""

import contextlib
import ctypes
from collections.abc import Iterator

import torch

from ..._runtime.hardware import FIXED_THREAD_COUNT, thread_count


@contextlib.contextmanager
def torch_on_one_thread() -> Iterator[None]:
    """After an op on logits, OpenMP's threads would spin for milliseconds, which is all of the next token.

    Unlike `torch.set_num_threads`, this concerns only the calling thread.
    """
    before, limit = torch.get_num_threads(), ctypes.CDLL(torch._C.__file__).omp_set_num_threads
    token = FIXED_THREAD_COUNT.set(thread_count())
    try:
        limit(1)
        yield
    finally:
        limit(before)
        FIXED_THREAD_COUNT.reset(token)

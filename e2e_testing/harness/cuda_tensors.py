"""Makes the runtime take torch's CPU tensors for CUDA's, in a process with the stand-in for the driver."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from torch_kiln._runtime import arrays
from torch_kiln._runtime.gpu import cuda, session


@contextlib.contextmanager
def tensors_on_cuda() -> Iterator[None]:
    adopt, to_dlpack = ctypes.CDLL("libcuda.so.1").standInAdopt, torch.utils.dlpack.to_dlpack

    def is_on_gpu(array: Any) -> bool:
        if isinstance(array, torch.Tensor):
            adopt(ctypes.c_void_p(array.data_ptr()), ctypes.c_size_t(array.nbytes))
        return isinstance(array, torch.Tensor)

    def exported(tensor: torch.Tensor) -> Any:
        is_on_gpu(tensor)
        # The word after a DLTensor's data is its device.
        cuda._tensor_in(capsule := to_dlpack(tensor), b"dltensor")[1] = cuda._DLPACK_CUDA
        return capsule

    with (
        mock.patch.object(session, "arrays", mock.Mock(wraps=arrays, is_on_gpu=is_on_gpu)),
        mock.patch.object(torch.utils.dlpack, "to_dlpack", exported),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda _: 7, create=True),
    ):
        yield

"""Runs StableHLO on XLA's CPU, through jaxlib."""

import copy
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch_mlir.ir as ir

from ..._runtime import arrays
from ..._runtime.arrays import Array
from ..._runtime.hardware import Target
from ..._support.stages import announce
from ...errors import DeviceError, LoweringError, failed_check
from ..stablehlo import artifact_of, register_stablehlo

# Otherwise XLA drops a rounding between two ops, and a NaN in a maximum.
_EXACT = [("xla_allow_excess_precision", False), ("xla_cpu_enable_fast_min_max", False)]


@functools.cache
def _opened() -> tuple[Any, int]:
    """A client of our own leaves JAX's settings and its GPUs alone."""
    try:
        import jax  # noqa: F401
        from jaxlib import xla_client
    except ImportError:
        raise DeviceError("running StableHLO needs JAX: pip install 'torch-kiln[xla]'") from None
    return xla_client.make_cpu_client(asynchronous=False), os.getpid()


def _cpu() -> Any:
    client, process = _opened()
    if process != os.getpid():
        raise DeviceError("XLA cannot be used in a forked process once its parent has used it; use 'spawn'")
    return client.devices()[0]


def on_device(array: Array) -> Any:
    """A copy, since XLA may keep the memory, and write to it."""
    device = _cpu()
    import jax

    with jax.enable_x64(True):
        return jax.device_put(arrays.copied(array), device)


def compiled_by_xla(artifact: bytes, is_exact: bool = True) -> Callable[[Sequence[Any]], list[np.ndarray]]:
    """Its @main must have static sizes."""
    device = _cpu()
    from jaxlib import xla_client as xla

    options = xla.CompileOptions()
    if is_exact:
        options.env_option_overrides = _EXACT
    try:
        executable = device.client.compile_and_load(artifact, xla.DeviceList((device,)), options)
    except xla.XlaRuntimeError as error:
        raise LoweringError(f"XLA could not compile the lowered model: {str(error)[:2000]}") from None
    return lambda buffers: list(map(np.asarray, executable.execute(list(buffers))))


class XlaCode:
    target = Target("xla", "host")
    overwriting: frozenset[int] = frozenset()

    def __init__(self, stablehlo: str) -> None:
        """Its last result is the status word."""
        announce("compiling with XLA")
        module = ir.Module.parse(stablehlo, register_stablehlo(ir.Context()))
        self._messages = [
            x.value for x in ir.SymbolTable(module.operation)["forward"].attributes["kiln.checks"]
        ]
        self._program = compiled_by_xla(artifact_of(module))
        self._weights: list[Any] = []

    def with_weights(self, weights: Mapping[int, Array]) -> "XlaCode":
        other = copy.copy(self)
        other._weights = list(map(on_device, weights.values()))
        return other

    def __call__(self, inputs: Sequence[Array], outputs: list[Array | None], ordinal: int = 0) -> None:
        _cpu()
        *results, status = self._program([*map(on_device, inputs), *self._weights])
        if status:
            raise failed_check(self._messages[status - 1])
        for number, result in enumerate(results):
            if outputs[number] is None:
                outputs[number] = arrays.copied(result)
            else:
                arrays.assign(outputs[number], result)

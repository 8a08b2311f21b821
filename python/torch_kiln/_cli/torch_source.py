"""A MODEL that is a .pt2 file or a Python object."""

import functools
import importlib
import importlib.util
import inspect
import logging
import operator
import os
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from torch.utils import _pytree as pytree

from .._compiler.compile import compile
from .._compiler.lower import lower
from .._compiler.quantisation.integer_tosa import lowered_on_levels
from .._compiler.verify import verify
from .._frontend.capture import Model
from .._frontend.capture.origins import innermost_in
from .._runtime import arrays
from .._runtime.executable import Executable
from ..errors import CaptureError, FileError
from .calibration import quantized_on_file
from .inputs import Inputs
from .sources import Options, Source


def _exported(path: str) -> Any:
    # It logs the cause with a traceback, and then raises an error that only points to the log.
    log, causes = logging.getLogger("torch.export"), list[object]()

    def keep_cause(record: logging.LogRecord) -> bool:
        causes.extend(record.exc_info[1:2] if record.exc_info else ())
        return False

    log.addFilter(keep_cause)
    try:
        return torch.export.load(path)
    except Exception as error:
        raise FileError(f"torch.export.load cannot read {path}: {[*causes, error][0]}") from None
    finally:
        log.removeFilter(keep_cause)


def _imported(name: str) -> Any:
    sys.path.insert(0, os.getcwd())
    if not name.endswith(".py"):
        return importlib.import_module(name)
    path = Path(name).absolute()
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)
    return module


def _needs_arguments(function: Any) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(p.default is p.empty and p.kind is not p.VAR_KEYWORD for p in parameters)


def _python_object(reference: str) -> tuple[Any, ...]:
    """The model, and then its example arguments and keywords if it brings any."""
    module, _, name = reference.rpartition(":")
    try:
        found = operator.attrgetter(name)(_imported(module))
        if inspect.isclass(found) or (inspect.isfunction(found) and not _needs_arguments(found)):
            found = found()
    except Exception as error:
        origin = innermost_in("".join(traceback.format_tb(error.__traceback__)))
        place = f" at {origin}" if origin else ""
        raise CaptureError(f"loading {reference} failed{place}: {type(error).__name__}: {error}") from error
    if isinstance(found, tuple) and not 1 <= len(found) <= 3:
        raise CaptureError(f"{reference} must give a model, (model, args) or (model, args, kwargs)")
    return found if isinstance(found, tuple) else (found,)


class TorchSource(Source):
    def __init__(self, name: str, inputs: Inputs, options: Options) -> None:
        self._options = options
        self._model, *own = (_exported(name),) if name.lower().endswith(".pt2") else _python_object(name)
        as_tensor = functools.partial(arrays.copied, place="cpu")
        given = pytree.tree_map_only(np.ndarray, as_tensor, (inputs.args, inputs.kwargs))
        args, kwargs = given if inputs else (*own, None, None)[:2]
        examples = Model(self._model).examples(args, kwargs)
        if examples is None:
            raise click.UsageError(f"{name} brings no example inputs; give them, like 1x3x224x224xf32")
        bound = examples.bound(examples.leaves)
        self._args, self._kwargs = bound.args, bound.kwargs
        self._names = list(bound.arguments)
        if options.quantize:
            self._model = quantized_on_file(self._model, bound, options)

    def _dynamic_shapes(self) -> Any:
        values = [*self._args, *self._kwargs.values()]
        positions = {name: at for at, name in enumerate(self._names[: len(self._args)])}
        positions |= {name: at for at, name in enumerate(self._kwargs, len(self._args))}
        positions |= {str(at): at for at in range(len(values))}
        declared: list[Any] = [None] * len(values)
        dims: dict[str, Any] = {}
        for text in self._options.dynamic:
            found = re.fullmatch(r"(\w+):(-?[0-9]+)(?::([A-Za-z_]\w*)(?::([1-9][0-9]*))?)?", text)
            if not found or found[1] not in positions:
                raise click.BadParameter(
                    f"{text!r} is not INPUT:AXIS[:LABEL[:MAX]], with an INPUT of {', '.join(positions)}",
                    param_hint="--dynamic",
                )
            at, axis = positions[found[1]], int(found[2])
            label = found[3] or f"input{at}_axis{axis}".replace("-", "_")
            dim = dims.setdefault(label, torch.export.Dim(label, max=int(found[4]) if found[4] else None))
            if found[4] and dim.max != int(found[4]):
                raise click.BadParameter(
                    f"give the MAX of {label} once, at its first use", param_hint="--dynamic"
                )
            declared[at] = (declared[at] or {}) | {axis: dim}
        return declared if dims else None

    def _common(self) -> dict[str, Any]:
        options = self._options
        return {
            "output_type": options.output_type or "linalg",
            "tosa_target": options.tosa_version,
            "dynamic_shapes": self._dynamic_shapes(),
            "keep_ir": options.keep_ir,
        }

    def lowered(self) -> Any:
        if self._options.has_integer_ends:
            return lowered_on_levels(self._model, (self._args, self._kwargs), self._options.tosa_version)
        return lower(self._model, self._args, self._kwargs, **self._common())

    def executable(self) -> Executable:
        device = {"backend": self._options.backend or "cpu", "target": self._options.target}
        return compile(self._model, self._args, self._kwargs, **device, **self._common())  # type: ignore[arg-type]

    def call(self, invent_inputs: bool) -> Callable[[], Any]:
        return functools.partial(self.executable(), *self._args, **self._kwargs)

    def verify(self, rtol: float | None, atol: float | None) -> dict[str, float]:
        return verify(self.executable(), self._args, self._kwargs, rtol=rtol, atol=atol)

"""An Executable for each kind of call that generation makes."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import Dim
from transformers.utils.generic import _registered_model_output_types
from transformers.utils.output_capturing import _CAN_RECORD_REGISTRY

from ..._compiler.executable import CompilingExecutable
from ..._compiler.traces import Options
from ..._frontend.capture import Model
from ..._support.subprocesses import meanwhile
from .layout import Layout
from .steps import CrossAttendingStep, CrossKeysAndValues, DecoderStep, Encoding, Step

Call = tuple[CompilingExecutable, Sequence[torch.Tensor]]
"""An Executable with arguments for it."""


class Kind(NamedTuple):
    """What needs a step of its own. A size of 1 is static, and a larger one dynamic."""

    is_batch: bool
    is_prompt: bool
    takes_positions: bool
    gives_all_logits: bool
    masks_source: bool = False
    has_dynamic_source: bool = False


def _dim(name: str, is_dynamic: bool, least: int = 2, most: int | None = None) -> Any:
    return Dim(name, min=least, max=most) if is_dynamic else None


def _kept(make: Callable[..., CompilingExecutable]) -> Callable[..., CompilingExecutable]:
    """Unlike `functools.cache`, it lets the weights go as soon as their owner does."""

    def kept(self: "Programs", *key: Hashable) -> CompilingExecutable:
        return self.made.get((make, key)) or self.made.setdefault((make, key), make(self, *key))

    return kept


class Programs:
    """They are made on demand, and compile at their first call."""

    def __init__(self, model: Any, max_length: int, options: Options) -> None:
        self._model, self._max_length = model, max_length
        # Each new class of model or of output adds to these tables, and no program depends on them.
        tables = _CAN_RECORD_REGISTRY, _registered_model_output_types
        self._options = dataclasses.replace(options, unwatched=tables)
        self.made: dict[Hashable, CompilingExecutable] = {}

    def _executable(self, module: torch.nn.Module, sizes: Sequence[dict[int, Any]]) -> CompilingExecutable:
        is_static = not any(dim for axes in sizes for dim in axes.values())
        options = dataclasses.replace(self._options, dynamic_shapes=None if is_static else tuple(sizes))
        return CompilingExecutable(Model(module), options, None)

    @_kept
    def step(self, kind: Kind, layout: Layout, cross_layout: Layout | None) -> CompilingExecutable:
        batch = _dim("batch", kind.is_batch)
        tokens = _dim("tokens", kind.is_prompt and self._max_length > 2, most=self._max_length)
        sizes = [{0: batch, 1: tokens}, {0: batch}, {0: batch, 1: tokens}, {}]
        cache, flags = [{1: batch}] * len(layout.tensors), (kind.takes_positions, kind.gives_all_logits)
        step: Step
        if cross_layout is None:
            step = DecoderStep(self._model, layout, *flags)
        else:
            step = CrossAttendingStep(self._model, layout, cross_layout, kind.masks_source, *flags)
            source = _dim("source", kind.has_dynamic_source, least=1)
            # A mask for sound has a length of its own, which the model shortens or ignores.
            masked = source if self._model.main_input_name == "input_ids" else source and Dim.AUTO
            sizes += [{0: batch, 1: source}, {0: batch, 1: masked} if kind.masks_source else {}]
            cache += [{1: batch, 3: source}] * len(cross_layout.tensors)
        return self._executable(step, sizes + cache)

    @_kept
    def encoder(self, input_name: str, is_batch: bool, *ranks: int) -> CompilingExecutable:
        """`ranks` are those of the source and of any mask. The model decides which sizes must be static."""
        sizes = [{0: _dim("batch", is_batch)} | dict.fromkeys(range(1, rank), Dim.AUTO) for rank in ranks]
        return self._executable(Encoding(self._model.get_encoder(), input_name), sizes)

    @_kept
    def cross(self, layout: Layout, is_batch: bool, has_dynamic_source: bool) -> CompilingExecutable:
        sizes = [{0: _dim("batch", is_batch), 1: _dim("source", has_dynamic_source, least=1)}]
        return self._executable(CrossKeysAndValues(self._model, layout), sizes)


def compile_together(calls: Iterable[Call]) -> None:
    """Each is traced while the compilers, which are other processes, work on those before it."""
    with contextlib.ExitStack() as stack:
        started = []
        for executable, args in calls:
            arguments = executable.model.required_examples(tuple(args), None)
            started.append(
                (executable, arguments, stack.enter_context(meanwhile(executable.traced(arguments))))
            )
        for executable, arguments, building in started:
            building.result()
            executable.trace_for(arguments)

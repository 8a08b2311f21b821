"""The graph that torchao quantises."""

import contextlib
import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ...errors import CaptureError

Batch = tuple[tuple[Any, ...], dict[str, Any]]


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def _with_dynamic_sizes(model: torch.nn.Module, example: Batch) -> torch.export.ExportedProgram:
    shapes = torch.export.ShapesCollection()
    for x in pytree.tree_leaves(example):
        if isinstance(x, torch.Tensor):
            shapes[x] = {axis: torch.export.Dim.AUTO for axis, size in enumerate(x.shape) if size > 1}
    return torch.export.export(model, *example, dynamic_shapes=shapes)


def _program(model: torch.nn.Module, example: Batch) -> torch.export.ExportedProgram:
    """A size of 1 would be static. So a single sample is doubled, if that changes nothing for it."""
    tensors = [x for x in pytree.tree_leaves(example) if isinstance(x, torch.Tensor) and x.dim()]
    if all(len(x) == 1 for x in tensors):
        doubled = pytree.tree_map_only(torch.Tensor, lambda x: torch.cat([x, x]) if x.dim() else x, example)
        with contextlib.suppress(Exception):
            program = _with_dynamic_sizes(model, doubled)
            results = (copy.deepcopy(x)(*example[0], **example[1]) for x in (program.module(), model))
            torch.testing.assert_close(*map(pytree.tree_leaves, results))
            return program
    return _with_dynamic_sizes(model, example)


def exported(model: Any, example: Batch) -> torch.fx.GraphModule:
    """Without writes in place, and with weights of its own. Each size is dynamic if the model allows that."""
    try:
        # PyTorch warns of its own classes as it copies them.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            if not isinstance(model, torch.export.ExportedProgram):
                is_module = isinstance(model, torch.nn.Module)
                model = _program(copy.deepcopy(model).eval() if is_module else _Function(model), example)
            graph = copy.deepcopy(model.run_decompositions({}).module())
    except Exception as error:
        raise CaptureError(
            f"quantising needs torch.export, which failed: {type(error).__name__}: {error}"
        ) from error
    graph.graph.eliminate_dead_code()
    return graph

"""The job that compares an op case with what eager gave where the kit was built."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

import torch_kiln

from ..harness.matching import assert_matches
from ..harness.outcome import outcome_of


@dataclass(frozen=True)
class Call:
    inputs: list[torch.Tensor]
    results: list[Any]
    """The leaves of the result, and then the inputs as the call left them."""


@dataclass(frozen=True)
class CaseJob:
    files: dict[str, bytes]
    """A .kiln file for each backend."""
    calls: Sequence[Call]

    def _compare(self, backend: str, place: str) -> None:
        with tempfile.NamedTemporaryFile() as file:
            file.write(self.files[backend])
            file.flush()
            model: Any = torch_kiln.load(file.name)
        # CUDA replays the third call with the same shapes.
        has_state = any(program.interface.state for program in model.programs)
        for call in [*self.calls] * (1 if has_state else 3):
            inputs = [x.to(place, copy=True) for x in call.inputs]
            results = pytree.tree_leaves((model(*inputs), inputs))
            # A model without arguments answers in NumPy's arrays.
            results = [torch.as_tensor(x).cpu() if hasattr(x, "shape") else x for x in results]
            assert_matches(results, call.results)

    def run(self, backend: str) -> dict[str, Any]:
        """CUDA code meets both host tensors and its own."""
        places = ["cpu", "cuda"] if backend == "cuda" else ["cpu"]
        return vars(outcome_of(lambda: [self._compare(backend, place) for place in places]))

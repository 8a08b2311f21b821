"""Compares torch-kiln with eager on the samples of PyTorch's own OpInfo database."""

import collections
import contextlib
import copy
import functools
import itertools
import random
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

import torch_kiln

from ..harness.framework import TARGETS
from ..harness.limits import TOSA
from ..harness.matching import TOLERANCES as CASE_TOLERANCES
from ..harness.outcome import Outcome, outcome_of, quietly
from .oracles import Function, exact_function, tested_function

with torch.random.fork_rng():
    from torch.testing._internal.common_methods_invocations import op_db

# Their results are random or uninitialised, or they run only on a GPU.
_UNCOMPARABLE = re.compile(
    r"empty|^rand|dropout|^(bernoulli|cauchy|exponential|geometric|log_normal|multinomial|normal|uniform)"
    r"|rrelu|fractional_max_pool|_lowrank|jiterator|^resize"
)
OPS = {op.full_name: op for op in op_db if not _UNCOMPARABLE.search(op.full_name)}
DTYPES = {
    **{"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "c64": torch.complex64},
    **{"i64": torch.int64, "i32": torch.int32, "i16": torch.int16, "i8": torch.int8, "ui8": torch.uint8},
    **{"bool": torch.bool, "f64": torch.float64, "c128": torch.complex128},
}
INVALID = "invalid"
"""Stands beside the dtypes, for the op's error inputs."""
# Samples are compiled together, in modules of at most this many.
_BATCH = 64
# After so many, the other samples of a dtype are skipped.
_MOST_REFUSALS = 3
# The samples hold solvers and long sums of numbers up to 9, where eager's own error is near 1e-5.
TOLERANCES = CASE_TOLERANCES | {torch.float32: (1e-4, 1e-4), torch.float64: (1e-10, 1e-10)}


class Calls(torch.nn.Module):
    """Calls the op once for each sample. All tensors of the samples are its arguments."""

    def __init__(self, op: Any, samples: Sequence[Any]) -> None:
        super().__init__()
        self._op, self._samples = op, samples
        self._tested = [tested_function(op, x) for x in samples]
        self._leaves, self._structure = pytree.tree_flatten(
            [(x.input, x.args, x.kwargs) for x in samples], lambda x: isinstance(x, torch.Size)
        )

    def given(self) -> list[torch.Tensor]:
        return [x for x in self._leaves if isinstance(x, torch.Tensor)]

    def tensors(self) -> tuple[torch.Tensor, ...]:
        return tuple(copy.deepcopy(x.detach()) for x in self.given())

    def forward(self, *tensors: torch.Tensor) -> list[Any]:
        return self._results(self._tested, tensors)

    def exact(self, *tensors: torch.Tensor) -> list[Any]:
        return self._results([exact_function(self._op, x) for x in self._samples], tensors)

    def _results(self, functions: Sequence[Function], tensors: Sequence[torch.Tensor]) -> list[Any]:
        given = iter(tensors)
        leaves = [next(given) if isinstance(x, torch.Tensor) else x for x in self._leaves]
        calls = pytree.tree_unflatten(leaves, self._structure)
        return [f(first, *args, **kwargs) for f, (first, args, kwargs) in zip(functions, calls, strict=True)]


def assert_close(actual: Any, expected: Any) -> None:
    assert len(pytree.tree_leaves(actual)) == len(pytree.tree_leaves(expected))
    for got, wanted in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        if not isinstance(wanted, torch.Tensor):
            assert repr(got) == repr(wanted), f"{got!r} is not {wanted!r}"
            continue
        rtol, atol = TOLERANCES.get(wanted.dtype.to_real(), (0, 0))
        # Elements that nearly cancel carry the rounding errors of the large ones.
        sizes = wanted.abs().nan_to_num(0, 0) if atol else torch.zeros(0)
        scale = max(float(sizes.float().median()), 1) if sizes.numel() else 1
        torch.testing.assert_close(got, wanted, rtol=rtol, atol=atol * scale, equal_nan=True)


def _compare(calls: Calls, target: str) -> None:
    inputs, eager_inputs = calls.tensors(), calls.tensors()
    actual = TARGETS[target](calls, calls.tensors(), None)(*inputs)
    for got, eager, exact in zip(actual, calls(*eager_inputs), calls.exact(*calls.tensors()), strict=True):
        if exact is None or not succeeds(assert_close, got, exact):
            assert_close(got, eager)
    assert_close(inputs, eager_inputs)


def succeeds(action: Callable[..., Any], *args: Any) -> bool:
    with contextlib.suppress(Exception):
        action(*args)
        return True
    return False


def _runs_in_eager(op: Any, sample: Any) -> bool:
    calls = Calls(op, [sample])
    return succeeds(lambda: calls(*calls.tensors()))


def _exports(op: Any, sample: Any) -> bool:
    calls = Calls(op, [sample])
    return succeeds(lambda: torch.export.export(calls, calls.tensors()))


def _spread(items: Sequence[Any], limit: int | None, seed: int) -> list[Any]:
    """One from each of `limit` equal stretches."""
    count, draw = min(limit or len(items), len(items)), random.Random(seed).randrange
    return [items[draw(i * len(items) // count, (i + 1) * len(items) // count)] for i in range(count)]


def _has_dropout(op: Any, sample: Any) -> bool:
    if op.name == "nn.functional.multi_head_attention_forward":
        return sample.args[9] > 0
    return bool(sample.kwargs.get("dropout_p"))


def samples_of(op: Any, dtype: str, limit: int | None, requires_grad: bool = False) -> list[Any]:
    if DTYPES[dtype] not in op.supported_dtypes("cpu"):
        return []
    torch.manual_seed(seed := zlib.crc32(f"{op.full_name} {dtype}".encode()))
    given = [x for x in op.sample_inputs("cpu", DTYPES[dtype], requires_grad) if not _has_dropout(op, x)]
    drawn = _spread(given, limit, seed)
    return [x for x in drawn if _runs_in_eager(op, x)]


def _on(sample: Any, outcome: Outcome) -> Outcome:
    return Outcome(outcome.status, f"{outcome.reason} [{sample.summary()[:300]}]")


class Verdicts:
    """The worst outcome of each dtype so far."""

    def __init__(self, op: Any, target: str, compare: Callable[[Calls, str], None] = _compare) -> None:
        self._op, self._target, self._compare = op, target, compare
        self.outcomes: dict[str, Outcome] = {}
        self._refusals = collections.Counter[str]()

    def _is_open(self, dtype: str) -> bool:
        status = self.outcomes.get(dtype, Outcome("pass")).status
        return status in ("pass", "refused") and self._refusals[dtype] < _MOST_REFUSALS

    def run(self, batch: Sequence[tuple[str, Any]]) -> None:
        """Halves a batch that fails, to find its samples that do."""
        if not (batch := [entry for entry in batch if self._is_open(entry[0])]):
            return
        calls = Calls(self._op, [sample for _, sample in batch])
        outcome = outcome_of(lambda: self._compare(calls, self._target))
        dtype, sample = batch[0]
        if outcome.status == "pass":
            self.outcomes = {dtype: outcome for dtype, _ in batch} | self.outcomes
        elif len(batch) > 1:
            self.run(batch[: len(batch) // 2])
            self.run(batch[len(batch) // 2 :])
            found = {x.status for x in self.outcomes.values()}
            if outcome.status != "refused" and not found & {"wrong", "crash"}:
                self.outcomes[dtype] = Outcome(
                    outcome.status, f"{outcome.reason} [only beside other samples]"
                )
        elif outcome.status != "refused":
            self.outcomes[dtype] = _on(sample, outcome)
        elif _exports(self._op, sample):
            self._refusals[dtype] += 1
            if self._refusals[dtype] == 1:
                self.outcomes[dtype] = outcome


def _assert_raises(calls: Calls, target: str) -> None:
    with contextlib.suppress(torch_kiln.ExecutionError):
        TARGETS[target](calls, calls.tensors(), None)(*calls.tensors())
        raise AssertionError("it runs, but eager raises")


def _check_invalid(op: Any, target: str) -> dict[str, Outcome]:
    """What eager rejects must raise a KilnError too, when it is compiled or called."""
    torch.manual_seed(0)
    given = op.error_inputs("cpu") if op.error_inputs_func else []
    samples = [x.sample_input for x in given if not _runs_in_eager(op, x.sample_input)]
    for sample in samples:
        outcome = outcome_of(functools.partial(_assert_raises, Calls(op, [sample]), target))
        if outcome.status in ("wrong", "crash"):
            return {INVALID: _on(sample, outcome)}
    return {INVALID: Outcome("pass")} if samples else {}


def check(name: str, target: str, limits: Mapping[str, int | None]) -> dict[str, Outcome]:
    """The worst outcome for each key of `limits`: a dtype, with the most samples to take, or INVALID.

    A dtype is left out if eager lacks it, or if all its samples are refused and beyond torch.export too.
    """
    op = OPS[name]
    verdicts = Verdicts(op, target)
    with quietly():
        samples = [(x, sample) for x in DTYPES if x in limits for sample in samples_of(op, x, limits[x])]
        # TOSA refuses these, which would halve every batch.
        apart = ("f64", "c128") if target in TOSA else ()
        for _, group in itertools.groupby(samples, lambda entry: entry[0] in apart):
            entries = list(group)
            for first in range(0, len(entries), _BATCH):
                verdicts.run(entries[first : first + _BATCH])
        return verdicts.outcomes | (_check_invalid(op, target) if INVALID in limits else {})

"""Compares torch-kiln with eager on the samples of PyTorch's own OpInfo database."""

import contextlib
import copy
import re
import warnings
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

import torch_kiln

from .framework import TARGETS
from .framework import TOLERANCES as CASE_TOLERANCES

with torch.random.fork_rng():
    from torch.testing._internal.common_methods_invocations import op_db

# Their results are random or uninitialised, or they run only on a GPU.
_UNCOMPARABLE = re.compile(
    r"empty|^rand|dropout|^(bernoulli|cauchy|exponential|geometric|log_normal|multinomial|normal|uniform)"
    r"|rrelu|fractional_max_pool|_lowrank|jiterator|^resize"
)
OPS = {op.full_name: op for op in op_db if not _UNCOMPARABLE.search(op.full_name)}
# Samples are compiled together, in modules of at most this many.
_BATCH = 24
# The samples hold solvers and long sums of numbers up to 9, where eager's own error is near 1e-5.
TOLERANCES = CASE_TOLERANCES | {torch.float32: (1e-4, 1e-4), torch.float64: (1e-10, 1e-10)}


@dataclass(frozen=True)
class Outcome:
    status: str
    """One of pass, refused, wrong and crash; or untested, if eager or torch.export takes no sample."""
    reason: str = ""


class _Calls(torch.nn.Module):
    """Calls the op once for each sample. All tensors of the samples are its arguments."""

    def __init__(self, op: Any, samples: Sequence[Any]) -> None:
        super().__init__()
        self._op = op
        self._leaves, self._structure = pytree.tree_flatten(
            [(x.input, x.args, x.kwargs) for x in samples], lambda x: isinstance(x, torch.Size)
        )

    def tensors(self) -> tuple[torch.Tensor, ...]:
        return tuple(copy.deepcopy(x.detach()) for x in self._leaves if isinstance(x, torch.Tensor))

    def forward(self, *tensors: torch.Tensor) -> list[Any]:
        given = iter(tensors)
        leaves = [next(given) if isinstance(x, torch.Tensor) else x for x in self._leaves]
        calls = pytree.tree_unflatten(leaves, self._structure)
        return [self._op(first, *args, **kwargs) for first, args, kwargs in calls]


def _assert_close(actual: Any, expected: Any) -> None:
    for got, wanted in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        if not isinstance(wanted, torch.Tensor):
            assert repr(got) == repr(wanted), f"{got!r} is not {wanted!r}"
            continue
        rtol, atol = TOLERANCES.get(wanted.dtype.to_real(), (0, 0))
        # Elements that nearly cancel carry the rounding errors of the large ones.
        sizes = wanted.abs().nan_to_num(0, 0) if atol else torch.zeros(0)
        scale = max(float(sizes.float().median()), 1) if sizes.numel() else 1
        torch.testing.assert_close(got, wanted, rtol=rtol, atol=atol * scale, equal_nan=True)


def _summary(error: BaseException) -> str:
    """Without shapes, paths and numbers, so that equal causes look equal."""
    text = re.sub(r"cannot lower \d+ operations?:\s*- |tracing the model failed( at \S+)?: ", "", str(error))
    return re.sub(r"\(.*\) -> \(.*\):", ":", text.strip().partition("\n")[0])[:160]


def _try(calls: _Calls, target: Callable[..., Any]) -> Outcome:
    inputs, eager_inputs = calls.tensors(), calls.tensors()
    try:
        actual = target(calls, calls.tensors(), None)(*inputs)
    except torch_kiln.ExecutionError as error:
        return Outcome("wrong", _summary(error))
    except torch_kiln.KilnError as error:
        is_ours = not re.match("kiln-opt|IREE|MLIR", str(error))
        return Outcome("refused" if is_ours else "crash", _summary(error) if is_ours else str(error)[:600])
    except Exception as error:
        return Outcome("crash", f"{type(error).__name__}: {error}"[:600])
    try:
        _assert_close([actual, inputs], [calls(*eager_inputs), eager_inputs])
    except (AssertionError, TypeError, ValueError) as error:
        return Outcome("wrong", " ".join(str(error).split())[:300])
    return Outcome("pass")


def _succeeds(action: Callable[..., Any], *args: Any) -> bool:
    with contextlib.suppress(Exception):
        action(*args)
        return True
    return False


def _runs_in_eager(op: Any, sample: Any) -> bool:
    calls = _Calls(op, [sample])
    return _succeeds(lambda: calls(*calls.tensors()))


def _exports(op: Any, sample: Any) -> bool:
    calls = _Calls(op, [sample])
    return _succeeds(lambda: torch.export.export(calls, calls.tensors()))


def _spread(items: Sequence[Any], limit: int | None) -> list[Any]:
    count = min(limit or len(items), len(items))
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]


def _failures(op: Any, samples: Sequence[Any], target: Callable[..., Any]) -> Iterable[tuple[Any, Outcome]]:
    """Halves a batch that fails, to find its samples that do."""
    if (outcome := _try(_Calls(op, samples), target)).status == "pass":
        return
    if len(samples) == 1:
        yield samples[0], outcome
        return
    yield from _failures(op, samples[: len(samples) // 2], target)
    yield from _failures(op, samples[len(samples) // 2 :], target)


def check(name: str, dtype: torch.dtype, target: str, limit: int | None = None) -> Outcome:
    """The worst outcome among the op's samples, or `limit` of them. After three refusals it stops."""
    op = OPS[name]
    if dtype not in op.supported_dtypes("cpu"):
        return Outcome("untested", "eager lacks this dtype")
    torch.manual_seed(zlib.crc32(name.encode()))
    refusals: list[Outcome] = []
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        samples = [x for x in _spread(list(op.sample_inputs("cpu", dtype)), limit) if _runs_in_eager(op, x)]
        batches = [samples[first : first + _BATCH] for first in range(0, len(samples), _BATCH)]
        beyond_export = 0
        for sample, outcome in (x for batch in batches for x in _failures(op, batch, TARGETS[target])):
            if outcome.status != "refused":
                return Outcome(outcome.status, f"{outcome.reason} [{sample.summary()[:300]}]")
            if not _exports(op, sample):
                beyond_export += 1
            elif len(refusals := [*refusals, outcome]) == 3:
                break
    if refusals:
        return refusals[0]
    return (
        Outcome("pass")
        if beyond_export < len(samples)
        else Outcome("untested", "torch.export cannot capture it")
    )

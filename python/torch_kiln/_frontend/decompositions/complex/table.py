"""Which decomposition applies to a call with complex operands."""

import functools
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from ...._support.kiln_opt import lowerable_operators
from .. import operator_name
from ..registry import BORROWED, OURS, Table, aten
from .parts import COMPLEX, overloads

# The real decompositions of these hold for complex tensors too. Others of ours would forget to conjugate.
_FOR_ANY_DTYPE = (
    *(aten.select, aten.unfold, aten.diagonal_scatter, aten.index, aten.gather, aten.take, aten.put),
    *(aten.index_put, aten.index_add, aten.index_fill, aten.scatter, aten.scatter_add, aten.masked_select),
    *(
        aten.nonzero,
        aten.nonzero_static,
        aten.linspace,
        aten.logspace,
        aten.linalg_vector_norm,
        aten._neg_view,
    ),
    *(op for op in OURS if op.overloadpacket.__name__.endswith("_copy")),
)


def _is_complex(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_is_complex, value))
    if isinstance(value, torch.Tensor):
        return value.dtype.is_complex
    return value.is_complex if isinstance(value, torch.dtype) else isinstance(value, complex)


def _choose(if_complex: Any, if_real: Any, *args: Any, **kwargs: Any) -> Any:
    rule = if_complex if _is_complex([*args, *kwargs.values()]) else if_real
    return rule(*args, **kwargs) if rule else NotImplemented


@functools.cache
def _pytorchs() -> Table:
    table = {**core_aten_decompositions(), **BORROWED, **get_decompositions([aten.norm])}
    return {op: rule for op, rule in table.items() if operator_name(op) not in lowerable_operators(True)}


def with_complex(real: Table) -> Table:
    table = _pytorchs() | {op: real[op] for op in overloads(*_FOR_ANY_DTYPE) if op in real} | COMPLEX
    return {op: functools.partial(_choose, table.get(op), real.get(op)) for op in table | real}

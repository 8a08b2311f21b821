"""Bags of embeddings, and embeddings of bounded norm."""

from typing import Any

import torch

from .registry import aten, decomposes, require, widened

_SUM, _MEAN, _MAX = range(3)


@decomposes(aten.embedding_renorm.default)
def _renormalize(weight: torch.Tensor, indices: torch.Tensor, max_norm: float, norm_type: float) -> Any:
    used = indices.flatten().long()
    rows = weight[used]
    norm = widened(torch.linalg.vector_norm(rows, norm_type, dim=1, keepdim=True))
    scaled = (widened(rows) * (max_norm / (norm + 1e-7))).to(weight.dtype)
    return weight.index_put([used], torch.where(norm > max_norm, scaled, rows))


@decomposes(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def _embedding_bag(
    weight: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: torch.Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Any:
    """The other three results serve only the backward pass, and are left out."""
    indices, offsets = indices.flatten().long(), offsets.long()
    length, bags = indices.size(0), offsets.size(0) - include_last_offset
    require(offsets[:1] == 0, "the first offset of an embedding bag must be 0")
    require(offsets <= length, "an offset of an embedding bag lies beyond the indices")
    require(offsets[:-1] <= offsets[1:], "the offsets of an embedding bag must not decrease")
    if include_last_offset and (mode != _SUM or padding_idx >= 0 or weight.dtype == torch.float64):
        # Only eager's kernel for plain sums leaves out what follows; the others disagree with each other.
        require(offsets[-1] == length, "the last offset of an embedding bag must be the number of indices")
    starts = torch.zeros(length + 1, dtype=torch.int64).scatter_add(0, offsets, torch.ones_like(offsets))
    # One more bag takes the padding, and whatever follows the last offset.
    bag = torch.where(indices == padding_idx, bags, (starts[:-1].cumsum(0) - 1).clamp(0, bags))
    rows = widened(aten.embedding(weight, indices))
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(-1, 1)
    result, index = rows.new_zeros(bags + 1, weight.size(1)), bag[:, None].expand_as(rows)
    if mode == _MAX:
        # Eager keeps a NaN only if it comes first in its bag.
        places = torch.arange(length)
        first = places.new_zeros(bags + 1).scatter_reduce(0, bag, places, "amin", include_self=False)
        rows = torch.where(rows.isnan() & (first[bag] != places)[:, None], -torch.inf, rows)
        result = result.scatter_reduce(0, index, rows, "amax", include_self=False)
    else:
        result = result.scatter_add(0, index, rows)
    if mode == _MEAN:
        result = (
            result / bag.new_zeros(bags + 1).scatter_add(0, bag, torch.ones_like(bag)).clamp_min(1)[:, None]
        )
    return result[:-1].to(weight.dtype).clone(), None, None, None

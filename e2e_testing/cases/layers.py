"""Pooling, resampling, recurrent layers and losses."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from ..harness.framework import between, case, exactly, floats, ints, module_case


def pool_and_unpool(x, special_values, samples):
    pooled, indices = F.max_pool2d(x, 2, return_indices=True)
    return (
        F.max_unpool2d(pooled, indices, 2, output_size=(5, 7)),
        F.adaptive_max_pool2d(x, (3, 4), return_indices=True),
        F.adaptive_max_pool1d(special_values, 3, return_indices=True),
        F.fractional_max_pool2d(x[:1], 2, (2, 3), return_indices=True, _random_samples=samples),
    )


case(
    "layers_pool_and_unpool",
    pool_and_unpool,
    floats("n", 2, 5, 7),
    exactly([[1, 1, 0, math.nan, math.nan, -math.inf, -math.inf, -math.inf]]),
    between(0, 1, 1, 2, 2),
)
case("layers_avg_pool1d_wide", lambda x: F.avg_pool1d(x, 7, 3, 2), floats(2, 3, 20))
case(
    "layers_adaptive_max_pool_dividing",
    lambda x: F.adaptive_max_pool2d(x.repeat(1, 3, 2), (3, 2)),
    floats(2, "m", "s"),
)
case("layers_adaptive_max_pool_dynamic", lambda x: F.adaptive_max_pool2d(x, (3, 2)), floats(2, "m", "s"))
case(
    "layers_antialias",
    lambda x: [F.interpolate(x, (3, 11), mode=mode, antialias=True) for mode in ("bicubic", "lanczos")],
    floats(1, 2, "s", 5),
)
case(
    "layers_grid_sample",
    lambda image, grid, volume, points: (
        F.grid_sample(image, grid, "bicubic", "reflection", align_corners=False),
        F.grid_sample(image, grid, "nearest", "border", align_corners=True),
        F.grid_sample(volume, points, align_corners=False),
    ),
    floats("n", 2, "m", 5),
    between(-2, 2, "n", 2, 3, 2),
    floats(1, 2, 3, 4, 2),
    between(-1.5, 1.5, 1, 2, 2, 2, 3),
)
case(
    "layers_embedding_bag",
    lambda ids, weight, offsets, scales: (
        F.embedding_bag(ids, weight, offsets, mode="sum", per_sample_weights=scales),
        F.embedding_bag(ids, weight, offsets, mode="mean", padding_idx=1),
        F.embedding_bag(ids, weight, offsets, mode="max"),
    ),
    ints(0, 5, "s"),
    floats(5, 3),
    exactly([0, 2, 2, 7]),
    floats("s"),
)
case(
    "layers_embedding_max_norm",
    lambda ids, w: F.embedding(ids, w, max_norm=1.5),
    ints(0, 6, "n", 2),
    floats(6, 3),
)
module_case("layers_bilinear", lambda: nn.Bilinear(3, 4, 2), floats("n", 3), floats("n", 4))
case(
    "layers_scale_dynamic",
    lambda x: (
        F.interpolate(x, scale_factor=1.5),
        F.interpolate(x, scale_factor=(0.8, 1.5), mode="bilinear"),
    ),
    floats(1, 2, "s", "m"),
)
case(
    "layers_scale_keeps_or_doubles_size",
    lambda x: [F.interpolate(x, scale_factor=(1.1, 2.1), mode=mode) for mode in ("nearest", "bilinear")],
    floats(1, 2, 4, 5),
)
case(
    "layers_resize_bytes",
    lambda x: (
        F.interpolate(x, (5, 9), mode="bicubic"),
        F.interpolate(x, (5, 3), mode="bilinear", antialias=True),
    ),
    ints(0, 256, 1, 2, "s", 7, dtype=torch.uint8),
)
case(
    "layers_ctc_loss",
    lambda x, targets, steps, lengths: F.ctc_loss(
        x.log_softmax(2), targets, steps, lengths, reduction="none"
    ),
    floats("s", 4, 3),
    exactly([[1, 1, 2], [2, 1, 0], [1, 1, 1], [0, 0, 0]]),
    exactly([9, 5, 4, 3]),
    exactly([3, 2, 3, 0]),
)
module_case(
    "layers_lstm_dynamic_length",
    lambda: nn.LSTM(3, 4, num_layers=2, bidirectional=True, proj_size=2, batch_first=True),
    floats("n", "m", 3),
)
module_case("layers_gru_dynamic_length", lambda: nn.GRU(3, 4, bias=False), floats("m", 2, 3))


class PackedLstm(nn.LSTM):
    def forward(self, x, lengths):
        outputs, last = super().forward(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(outputs, total_length=3), last


module_case(
    "layers_lstm_packed", lambda: PackedLstm(3, 4, bidirectional=True), floats(3, 4, 3), ints(1, 4, 4)
)
case(
    "layers_soft_margin_overflows_float16",
    lambda x, y: F.soft_margin_loss(x, y, reduction="none"),
    *(exactly(x, torch.float16) for x in ([-5.0, 1, 0], [3.0, 1, -1])),
)

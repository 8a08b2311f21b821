"""Shapes that reach each path of the CPU's fused kernels, with odd sizes and tails."""

from math import inf, nan

import torch
import torch.nn.functional as F
from torch import nn

from torch_kiln import LoweringError

from ..harness.framework import between, case, exactly, floats, module_case
from ..harness.limits import STATIC_SIZES, limit


class Residual(nn.Module):
    """The first convolution stores its channels last, as Winograd's method needs."""

    def __init__(self, channels, filters, padding):
        super().__init__()
        self.first, self.second = nn.Conv2d(2, channels, 1), nn.Conv2d(channels, filters, 3, padding=padding)
        self.skip = nn.Conv2d(2, filters, 3, padding=padding)

    def forward(self, x):
        return F.max_pool2d((self.second(self.first(x).relu()) + self.skip(x)).relu(), 3, 1, 1)


module_case("winograd_side_4_ragged", lambda: Residual(32, 48, 1), floats(1, 2, 26, 23))
module_case("winograd_side_2_unpadded", lambda: Residual(48, 32, 0), floats(2, 2, 11, 12))
module_case("winograd_dynamic", lambda: Residual(32, 32, 1), floats("n", 2, "s", "m"))
module_case(
    "padding_in_producer",
    lambda: nn.Sequential(
        nn.Conv2d(3, 19, 1),
        nn.ConstantPad2d((0, 2, 1, 0), 1.5),
        nn.Conv2d(19, 19, 2, groups=19),
        nn.ZeroPad2d(1),
    ),
    floats("n", 3, "m", 5),
)
module_case(
    "padding_of_one_pixel",
    lambda: nn.Sequential(nn.Conv2d(3, 20, 1), nn.Conv2d(20, 4, 3, 1, 1)),
    floats(2, 3, 1, 1),
)
case("padding_of_product", lambda x, y: F.pad(x @ y, (0, 0, 2, 1), value=-1), floats(5, 7), floats(7, 18))

case(
    "rows_with_infinities",
    lambda x: (x.softmax(1), x.log_softmax(1), x.amin(1)),
    exactly([[-inf] * 19, [-inf] * 18 + [2.0], [nan] + [0.0] * 18, [1.0] * 18 + [inf]]),
)
case(
    "rows_spelled_out",
    lambda x, w: (y := x - x.mean(-1, keepdim=True)) / (y * y).mean(-1, keepdim=True).sqrt() * w,
    *(floats(2, "n", 41), floats(2, 1, 41)),
)
case("rows_to_one_value", lambda x: (x.logsumexp(-1), x.std(-1)), floats("n", "s"))
case("rows_used_twice", lambda x: ((y := x - x.amax(1, keepdim=True)).exp().sum(1), y), floats(4, 24))
case("rows_read_across", lambda x: ((x - x.sum(1)).exp(), (x - x.amax(1, keepdim=True)).T * x), floats(9, 9))
case("rows_long", lambda x: (x.softmax(1), x[:, 3:].mean(1)), between(0, 1, 2, 9001))
case(
    "rows_masked_by_bools",
    lambda x: torch.where(x[0] > 0, x - x.amax(-1, keepdim=True), 0).half(),
    floats(3, 2, 21),
)


def with_all_steps(x):
    peak = x.amax(-1, keepdim=True)
    early = peak.T
    powers = (x - peak).exp()
    total = powers.sum(-1, keepdim=True)
    return early, powers, total, (powers / total).half()


# Long enough for a workgroup on a GPU.
case("rows_with_several_results", with_all_steps, floats("n", 75))
case("rows_of_many_subgroups", lambda x: x.log_softmax(-1), floats(2, 3, 1500))
case("rows_beyond_the_grid", lambda x: x.softmax(-1), floats(66000, 32))
case(
    "rows_with_one_nan",
    lambda x: (x.amax(1), x.amin(1), x.softmax(1)),
    exactly([[0.0] * 200 + [nan] + [0.0] * 99, [-inf] * 299 + [1.0], [1.0] * 150 + [inf] * 150]),
)
case("rows_selected", lambda x: with_all_steps(x[x[:, 0] > 9]), floats(4, 40))
limit("no size may depend on data", STATIC_SIZES, LoweringError, "rows_selected")


def steps_with_later_inputs(x, a):
    y, steps = x - x.amax(-1, keepdim=True), []
    p, q, r = a.flip(0), a.flip(1), a.roll(1, 0)
    for _ in range(6):
        steps.append(y := (y * p + q) * r)
    return steps


case("rows_read_later_kernels", steps_with_later_inputs, floats(4, 64), between(0, 1, 4, 64))


def residual_computed_later(x, w, v):
    """The matmul's epilogue reads what the convolution stores in another order."""
    return (x.flatten(2) @ w).view(x.shape) + torch.nn.functional.conv2d(x, v)


case(
    "epilogue_reads_later_kernel",
    residual_computed_later,
    floats(1, 8, 4, 8),
    floats(32, 32),
    floats(8, 8, 1, 1),
)


class InvertedResidual(nn.Module):
    """Widens, filters each channel by itself, and narrows again."""

    def __init__(self, channels, wide, *window, border=1, **options):
        super().__init__()
        self.widen = nn.Sequential(nn.Conv2d(channels, wide, 1), nn.ReLU6(), nn.ConstantPad2d(border, 0.5))
        self.depthwise = nn.Conv2d(wide, wide, *window, groups=wide, **options)
        self.narrow = nn.Conv2d(wide, channels, 1)

    def forward(self, x):
        y = self.narrow(self.depthwise(self.widen(x)).relu())
        return x + y if x.shape[2:] == y.shape[2:] else y


module_case("depth_first_with_residual", lambda: InvertedResidual(8, 48, 3), floats("n", 8, 37, 23))
module_case(
    "depth_first_strided", lambda: InvertedResidual(5, 80, 3, 2, border=(0, 1, 0, 1)), floats(1, 5, 46, 30)
)
module_case("depth_first_of_small_image", lambda: InvertedResidual(96, 112, 5, border=2), floats(1, 96, 5, 7))
module_case(
    "depth_first_dilated",
    lambda: InvertedResidual(4, 32, (3, 2), (1, 3), border=(1, 0, 6, 3), dilation=2),
    floats(3, 4, 19, 11),
)
module_case(
    "depth_first_with_pooling",
    lambda: nn.Sequential(
        nn.Conv2d(3, 32, 5, 2), nn.MaxPool2d(3, 2, 1), nn.Conv2d(32, 7, 1), nn.ZeroPad2d(1)
    ),
    floats(2, 3, 61, 47),
)
module_case("linear_in_depth_blocks", lambda: nn.Linear(2400, 53), between(0, 0.5, "n", 21, 2400))
module_case("linear_in_uneven_blocks", lambda: nn.Linear(2411, 53), between(0, 0.5, "n", 21, 2411))
case(
    "winograd_of_computed_filters",
    lambda x, first, second: F.conv2d(F.conv2d(x, first).relu(), second.sin(), padding=1),
    *(floats(4, 2, 31, 33), between(-0.5, 0.5, 32, 2, 1, 1), between(-0.1, 0.1, 32, 32, 3, 3)),
)
case(
    "formulas_keep_channels_last",
    lambda x, w: (F.conv_transpose2d(y := F.conv2d(x, w), w, stride=(2, 3)).sin(), y.flip(2).cumsum(1)),
    *(floats("n", 17, "m", 5), between(-0.2, 0.2, 19, 17, 1, 1)),
)


class Token(nn.Module):
    def __init__(self, position):
        super().__init__()
        self.position = position

    def forward(self, x):
        return x[:, self.position]


module_case(
    "one_token_of_layer",
    lambda: nn.Sequential(nn.TransformerEncoderLayer(64, 4, 96, batch_first=True), Token(5)),
    floats(3, 33, 64),
)
case(
    "one_row_of_dynamic_product",
    lambda x, w: ((x @ w).softmax(-1) * torch.arange(x.size(1))[:, None])[:, 1, 3:],
    *(floats(1, "s", 8), between(-0.5, 0.5, 8, 130)),
)
case(
    "one_row_and_others",
    lambda x: (
        (y := x.exp())[2],
        y[3],
        (z := x.sin())[:, 7],
        z.sum(),
        x.cumsum(0)[5],
        x.view(90, 70).tanh()[4],
    ),
    between(0, 1, 70, 90),
)
case(
    "attention_in_blocks",
    F.scaled_dot_product_attention,
    floats("n", 3, 53, 16),
    *[floats("n", 3, 41, 16)] * 2,
)
case(
    "transpose_in_strips",
    lambda x, y: (x.mT + y, x.permute(1, 2, 0).clone()),
    floats(70, 67, 5),
    floats(5, 67),
)

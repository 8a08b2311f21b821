"""Common kinds of network that no model library has, from torch.nn's layers."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional


def mlp(*widths: int) -> nn.Sequential:
    layers = [x for pair in itertools.pairwise(widths) for x in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Tagger(nn.Module):
    """Labels each token, with a stacked bidirectional LSTM."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(20000, 256), nn.Linear(512, 32)
        self.lstm = nn.LSTM(256, 256, 2, batch_first=True, bidirectional=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0])


class Listener(nn.Module):
    """Speech recognition with convolutions and a GRU."""

    def __init__(self) -> None:
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(80, 256, 11, 2, 5), nn.BatchNorm1d(256), nn.Hardtanh(0, 20))
        self.gru, self.head = nn.GRU(256, 384, 3), nn.Linear(384, 29)

    def forward(self, spectrogram: Tensor) -> Tensor:
        return self.head(self.gru(self.front(spectrogram).permute(2, 0, 1))[0]).log_softmax(2)


class Recommender(nn.Module):
    """As DLRM: a pooled lookup in each table, and the dot products of all pairs of those."""

    def __init__(self, tables: int = 26, rows: int = 20000, width: int = 64) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="sum") for _ in range(tables))
        self.pairs = nn.Buffer(torch.tril_indices(tables + 1, tables + 1, -1))
        self.bottom, self.top = mlp(13, 512, 256, width), mlp(width + self.pairs.size(1), 512, 256, 1)

    def forward(self, ids: Tensor) -> Tensor:
        dense = self.bottom(ids[:, :13, 0].float().log1p())
        features = torch.stack([dense, *(bag(ids[:, n]) for n, bag in enumerate(self.tables))], 1)
        products = (features @ features.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], 1))


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        self.down = nn.ModuleList(itertools.starmap(self._block, itertools.pairwise((3, *widths))))
        rising = list(itertools.pairwise(widths[::-1]))
        self.up = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, 2) for wide, narrow in rising)
        self.joins = nn.ModuleList(self._block(2 * narrow, narrow) for _, narrow in rising)
        self.head = nn.Conv2d(widths[0], 4, 1)

    @staticmethod
    def _block(inputs: int, outputs: int) -> nn.Module:
        layers = [(nn.Conv2d(x, outputs, 3, padding=1), nn.GroupNorm(8, outputs)) for x in (inputs, outputs)]
        return nn.Sequential(*layers[0], nn.SiLU(), *layers[1], nn.SiLU())

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up, join in zip(self.up, self.joins, strict=True):
            x = join(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def upscaler(width: int = 64) -> nn.Module:
    """As EDSR."""

    def conv(inputs: int = width, outputs: int = width) -> nn.Module:
        return nn.Conv2d(inputs, outputs, 3, padding=1)

    body = Residual(*(Residual(conv(), nn.ReLU(), conv()) for _ in range(8)), conv())
    return nn.Sequential(conv(3), body, conv(outputs=4 * width), nn.PixelShuffle(2), conv(outputs=3))


def style_transfer() -> nn.Module:
    """As Johnson's: reflected padding, instance norm and transposed convolutions."""

    def conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> list[nn.Module]:
        layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, padding_mode="reflect")
        return [layer, nn.InstanceNorm2d(outputs, affine=True), nn.ReLU()]

    def up(inputs: int) -> list[nn.Module]:
        layer = nn.ConvTranspose2d(inputs, inputs // 2, 3, 2, 1, 1)
        return [layer, nn.InstanceNorm2d(inputs // 2, affine=True), nn.ReLU()]

    blocks = [Residual(*conv(128, 128), *conv(128, 128)[:2]) for _ in range(5)]
    down = [*conv(3, 32, 9), *conv(32, 64, stride=2), *conv(64, 128, stride=2)]
    return nn.Sequential(*down, *blocks, *up(128), *up(64), conv(32, 3, 9)[0])


def video_classifier() -> nn.Module:
    """A residual network of 3-D convolutions."""

    def conv(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv3d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm3d(outputs), nn.ReLU()]

    layers = [nn.Conv3d(3, 32, (3, 7, 7), (1, 2, 2), (1, 3, 3)), nn.ReLU()]
    for width in (32, 64, 128):
        layers += [Residual(*conv(width, width), *conv(width, width)[:2]), *conv(width, 2 * width, 2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(256, 400))


class _Dense(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, super().forward(x)], 1)


def densenet(growth: int = 32) -> nn.Module:
    """The blocks of DenseNet-121, in which each layer reads all earlier ones."""

    def conv(inputs: int, outputs: int, size: int) -> list[nn.Module]:
        return [nn.BatchNorm2d(inputs), nn.ReLU(), nn.Conv2d(inputs, outputs, size, 1, size // 2, bias=False)]

    layers, width = [nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for count in (6, 12, 24, 16):
        if width > 64:
            layers += [*conv(width, width := width // 2, 1), nn.AvgPool2d(2)]
        for _ in range(count):
            layers.append(_Dense(*conv(width, 4 * growth, 1), *conv(4 * growth, growth, 3)))
            width += growth
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))


class GraphNetwork(nn.Module):
    """As GraphSAGE, with messages along a list of edges."""

    def __init__(self, nodes: int = 10000, edges: int = 80000, width: int = 128) -> None:
        super().__init__()
        self.edges = nn.Buffer(torch.randint(nodes, (2, edges)))
        self.own, self.others = (nn.ModuleList(nn.Linear(width, width) for _ in range(3)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        sources, targets = self.edges
        degrees = x.new_zeros(x.size(0)).scatter_add(0, targets, x.new_ones(targets.shape)).clamp_min(1)
        for own, others in zip(self.own, self.others, strict=True):
            sums = torch.zeros_like(x).scatter_add(0, targets[:, None].expand(-1, x.size(1)), x[sources])
            x = (own(x) + others(sums / degrees[:, None])).relu()
        return x

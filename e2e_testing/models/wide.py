"""The models of the wide benchmark: one or more of each kind. Those added here have random weights."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

from ..harness.framework import randomized
from . import networks
from .workloads import WORKLOADS, MainOutput, Workload


class _Calling(nn.Module):
    def __init__(self, inner: nn.Module, call: Callable[[Any, Tensor], Tensor]) -> None:
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, batch: Tensor) -> Tensor:
        return self.call(self.inner, batch)


class _Random(Workload):
    def load(self) -> nn.Module:
        """Signals keep their size through the layers, so that errors show, and none becomes subnormal."""
        model = self.build().requires_grad_(False)
        for layer in model.modules():
            if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd):
                layer.weight.normal_(0, layer.weight[0].numel() ** -0.5)
        return randomized(model)


def _on_floats(build: Callable[[], nn.Module], *shape: int) -> Workload:
    return _Random(build, functools.partial(torch.randn, shape))


def _on_ids(build: Callable[[], nn.Module], *shape: int) -> Workload:
    return _Random(build, functools.partial(torch.randint, 20000, shape))


def _transformers(name: str, **options: Any) -> Callable[[], nn.Module]:
    return lambda: MainOutput((kind := getattr(hf, name))(kind.config_class(**options)))


def _denoiser() -> nn.Module:
    import diffusers

    model = diffusers.UNet2DModel(block_out_channels=(64, 128, 192, 256), attention_head_dim=32)
    return _Calling(model, lambda unet, x: unet(x, torch.tensor([500])).sample)


def _decoder() -> nn.Module:
    import diffusers

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 3, "up_block_types": ("UpDecoderBlock2D",) * 3}
    return diffusers.AutoencoderKL(block_out_channels=(64, 128, 256), **blocks).decoder


def _vocoder() -> nn.Module:
    return hf.SpeechT5HifiGan(hf.SpeechT5HifiGanConfig(upsample_initial_channel=256))


def _segformer() -> nn.Module:
    model = hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=150))
    return _Calling(model, lambda segformer, x: segformer(x).logits)


def _whisper() -> nn.Module:
    return MainOutput(hf.WhisperModel(hf.WhisperConfig()).encoder)


_TINY = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768}
_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "image_size": 224}
_FORECAST = {"num_input_channels": 7, "context_length": 512, "patch_length": 16, "patch_stride": 8}

TUNED = WORKLOADS | {
    "convnext": _on_floats(_transformers("ConvNextModel"), 1, 3, 224, 224),
    "densenet": _on_floats(networks.densenet, 1, 3, 224, 224),
    "segformer": _on_floats(_segformer, 1, 3, 256, 256),
    "unet": _on_floats(networks.UNet, 1, 3, 128, 128),
    "edsr": _on_floats(networks.upscaler, 1, 3, 64, 64),
    "diffusion_unet": _on_floats(_denoiser, 1, 3, 32, 32),
    "hifigan": _on_floats(_vocoder, 1, 64, 80),
    "lstm": _on_ids(networks.Tagger, 1, 100),
    "dlrm": _on_ids(networks.Recommender, 128, 26, 20),
    "graphsage": _on_floats(networks.GraphNetwork, 10000, 128),
    "video": _on_floats(networks.video_classifier, 1, 3, 8, 56, 56),
    "mlp": _on_floats(functools.partial(networks.mlp, 64, 256, 256, 10), 1, 64),
}
HELD_OUT = {
    "efficientnet": _on_floats(_transformers("EfficientNetModel", **_B0), 1, 3, 224, 224),
    "regnet": _on_floats(_transformers("RegNetModel"), 1, 3, 224, 224),
    "yolos": _on_floats(_transformers("YolosForObjectDetection", **_TINY), 1, 3, 320, 320),
    "style_transfer": _on_floats(networks.style_transfer, 1, 3, 128, 128),
    "vae_decoder": _on_floats(_decoder, 1, 4, 16, 16),
    "whisper": _on_floats(_whisper, 1, 80, 3000),
    "wav2vec2": _on_floats(_transformers("Wav2Vec2Model", num_hidden_layers=4), 1, 32000),
    "gru": _on_floats(networks.Listener, 4, 80, 200),
    "patchtst": _on_floats(_transformers("PatchTSTModel", **_FORECAST), 4, 512, 7),
}
"""Nothing is tuned on these, so they tell how the code generator does on a model that it has not met."""
MODELS = TUNED | HELD_OUT

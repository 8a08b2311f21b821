"""The models that torch-kiln is tested and timed on."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers as hf


class MainOutput(torch.nn.Module):
    """Keeps the first of a Hugging Face model's outputs: its logits or hidden states."""

    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        return self.inner(batch, return_dict=False)[0]


@dataclass(frozen=True)
class Workload:
    build: Callable[[], torch.nn.Module]
    draw_input: Callable[[], torch.Tensor]

    def load(self) -> torch.nn.Module:
        return MainOutput(self.build()).eval()


def _image() -> torch.Tensor:
    return torch.randn(1, 3, 224, 224)


def _tokens() -> torch.Tensor:
    return torch.randint(5, 20000, (1, 128))


def _deberta() -> torch.nn.Module:
    """DeBERTa-base with random weights, and relative attention, which is built on aten.gather."""
    relative = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "max_relative_positions": -1}
    return hf.DebertaForSequenceClassification(hf.DebertaConfig(position_biased_input=False, **relative))


WORKLOADS = {
    "resnet50": Workload(
        lambda: hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), _image
    ),
    "minilm": Workload(
        lambda: hf.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"), _tokens
    ),
    "distilgpt2": Workload(
        lambda: hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False), _tokens
    ),
    "deberta": Workload(_deberta, _tokens),
}

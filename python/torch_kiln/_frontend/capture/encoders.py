"""`nn.TransformerEncoder` with a padding mask, which eager computes on nested tensors where it can.

That leaves zeros at the padded positions. PyTorch turns it off for any trace, so it is done here with masks.
"""

import contextlib
import contextvars
import dataclasses
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .patches import replaced_in_this_thread

_PYTORCHS_FORWARD = torch.nn.TransformerEncoder.forward


class Switches(NamedTuple):
    """What an encoder's path depends on, beside the model."""

    is_allowed: bool
    has_grad_mode: bool
    argument_needs_grad: bool


def switches(arguments: Iterable[Any] = ()) -> tuple[bool, bool, bool]:
    """The fields of `Switches` for a call made now."""
    has_grad_mode = torch.is_grad_enabled()
    needs_grad = has_grad_mode and any(isinstance(x, Tensor) and x.requires_grad for x in arguments)
    return torch.backends.mha.get_fastpath_enabled(), has_grad_mode, needs_grad


def dropped_positions(padding: Tensor, checks_mask: bool = True) -> Tensor:
    """Eager keeps as many leading positions as are not padding, or the whole batch if it finds a gap."""
    is_padding = padding != 0
    beyond = torch.arange(padding.size(1), device=padding.device) >= (~is_padding).sum(1, keepdim=True)
    return beyond & (beyond == is_padding).all() if checks_mask else beyond


def zeroed(x: Tensor, dropped: Tensor) -> Tensor:
    return x.masked_fill(dropped[..., None], 0)


def _has_subclass(tensors: Iterable[Any]) -> bool:
    """As `has_torch_function`, which also counts the modes of a trace."""
    plain = torch._C._disabled_torch_function_impl
    return any(
        type(x) is not Tensor and getattr(x, "__torch_function__", plain) is not plain for x in tensors
    )


class _NeedsGradMode(BaseException):
    """No Exception, which the model might catch."""


class _Encoders:
    def __init__(self, caller: Switches) -> None:
        self._caller = caller
        self.has_grad_mode = False
        self.depends_on: Switches | None = None

    @contextlib.contextmanager
    def as_in_eager(self) -> Iterator[None]:
        with (
            replaced_in_this_thread(torch.nn.TransformerEncoder, "forward", self._forward),
            torch.enable_grad() if self.has_grad_mode else contextlib.nullcontext(),
        ):
            yield

    def _forward(
        self,
        encoder: Any,
        src: Tensor,
        mask: Any = None,
        src_key_padding_mask: Any = None,
        is_causal: Any = None,
    ) -> Tensor:
        padding, first = src_key_padding_mask, encoder.layers[0]
        layers: Any = types.SimpleNamespace(layers=encoder.layers, norm=None, use_nested_tensor=False)
        # PyTorch would read the mask to find this hint, which changes no result.
        is_causal, has_mask = bool(is_causal), padding is not None or mask is not None
        if not has_mask or first.training or src.dim() != 3 or not self._takes_fast_paths(first, src):
            result = _PYTORCHS_FORWARD(layers, src, mask, padding, is_causal)
        else:
            dropped = None
            if mask is None and getattr(encoder, "use_nested_tensor", False):
                checks_mask = getattr(encoder, "mask_check", True)
                dropped = dropped_positions(padding, checks_mask)
                # A NaN in the padding reaches no other position.
                src = zeroed(src, dropped)
                if not checks_mask:
                    padding = dropped
                elif padding.is_floating_point():
                    padding = padding.masked_fill(dropped, -torch.inf)
            with replaced_in_this_thread(torch.overrides, "has_torch_function", _has_subclass):
                result = _PYTORCHS_FORWARD(layers, src, mask, padding, is_causal)
            result = result if dropped is None else zeroed(result, dropped)
        return result if encoder.norm is None else encoder.norm(result)

    def _takes_fast_paths(self, first: torch.nn.Module, src: Tensor) -> bool:
        self.depends_on = self._caller
        if self._caller.has_grad_mode and not self.has_grad_mode:
            raise _NeedsGradMode
        operands = [src, *first.parameters()]
        needs_grad = self._caller.argument_needs_grad or any(x.requires_grad for x in operands)
        is_allowed = torch.backends.mha.get_fastpath_enabled() and not _has_subclass(operands)
        return is_allowed and not (torch.is_grad_enabled() and needs_grad)


_current = contextvars.ContextVar[_Encoders | None]("encoders", default=None)


def as_in_eager() -> contextlib.AbstractContextManager[None]:
    """The model is called within this."""
    return (_current.get() or _Encoders(Switches(*switches()))).as_in_eager()


def following_encoders(capture: Callable[[], Any], arguments: Iterable[Any]) -> Any:
    """A model is traced without grad mode, unless it has an encoder that asks for the caller's."""
    token = _current.set(encoders := _Encoders(Switches(*switches(arguments))))
    try:
        captured = capture()
    except _NeedsGradMode:
        encoders.has_grad_mode = True
        captured = capture()
    finally:
        _current.reset(token)
    return dataclasses.replace(captured, switches=encoders.depends_on)

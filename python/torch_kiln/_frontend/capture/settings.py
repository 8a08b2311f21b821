"""PyTorch's global switches, as tracing needs them."""

import contextlib
import gc
import linecache
import logging
import types
from collections.abc import Iterator
from unittest import mock

import torch
import torch._dynamo.config as dynamo_config
import torch.fx.experimental._config as shape_config
from torch._dynamo.convert_frame import compile_lock
from torch._higher_order_ops.scan import scan
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from ..._support.forks import free_after_fork
from ..decompositions.composites import our_expansions

# make_fx patches classes for the whole process while it runs, ours and that of torch.compile alike.
_TRACING = free_after_fork(compile_lock)
# Each new patch would leave a context variable behind, so these two are reused.
# Size-oblivious tracing guards on a size being 1 only where the answer depends on it.
_SIZE_OBLIVIOUS = shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
# What torch.compile wraps is traced as it was written, and a float that a branch reads stays a constant.
_THROUGH_DYNAMO = dynamo_config.patch(error_on_nested_fx_trace=False, specialize_float=True)
_LOGS = ("torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes")


def _default_device_is_set() -> bool:
    return any(isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())


@contextlib.contextmanager
def _sparing_other_threads() -> Iterator[None]:
    """make_fx sets a flag for the whole process, on which `torch.compile`d functions raise.

    A setting's default holds for all threads, and its override only for this one.
    """
    setting = dynamo_config._config["force_compile_during_fx_trace"]  # type: ignore[attr-defined]
    token = setting.user_override.set(False)
    try:
        with mock.patch.object(setting, "default", True):
            yield
    finally:
        setting.user_override.reset(token)


@contextlib.contextmanager
def _dropping_generated_source() -> Iterator[None]:
    """torch.fx keeps the text of every graph for the life of the process."""
    sources = torch.fx.graph_module._loader.eval_cache
    earlier = set(sources)
    try:
        yield
    finally:
        for name in set(sources) - earlier:
            del sources[name]
            linecache.cache.pop(name, None)


def forget_control_flow() -> None:
    """These ops run through Dynamo, which would fix a dynamic size by comparing it with an earlier call's."""
    for function in (torch.cond, torch.while_loop, scan):
        for constant in function.__code__.co_consts:
            if isinstance(constant, types.CodeType):
                torch._dynamo.reset_code(constant)


@contextlib.contextmanager
def tracing_settings() -> Iterator[None]:
    with (
        _TRACING,
        our_expansions(),
        torch.inference_mode(False),
        torch.no_grad(),
        _SIZE_OBLIVIOUS,
        _THROUGH_DYNAMO,
        _sparing_other_threads(),
        _dropping_generated_source(),
        # Most graphs are edited before they run, or never run.
        _use_lazy_graph_module(True),
        contextlib.ExitStack() as restore,
    ):
        if _default_device_is_set():
            restore.enter_context(torch.device("cpu"))
        # Autocast would keep the fake casts of real weights for eager's next call.
        restore.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        restore.callback(torch.clear_autocast_cache)
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(False)
        # A trace makes many objects that stay. Collections would also run finalisers within the model.
        restore.callback(gc.enable if gc.isenabled() else gc.disable)
        gc.disable()
        # They log the errors that they also raise, and another trace may yet succeed.
        for log in map(logging.getLogger, _LOGS):
            restore.callback(setattr, log, "disabled", log.disabled)
            log.disabled = True
        yield

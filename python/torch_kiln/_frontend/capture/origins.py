"""Records on each traced node the line of the user's Python that it came from."""

import contextlib
import contextvars
import functools
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_FRAMEWORKS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/", "<frozen ")
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


class Origin(NamedTuple):
    path: str
    line: int

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"


_assumed = contextvars.ContextVar[Origin | None]("origin", default=None)


@functools.lru_cache(4096)
def is_users(path: str) -> bool:
    if path.startswith(_STANDARD_LIBRARY) and "site-packages" not in path:
        return False
    return not path.startswith((*_FRAMEWORKS, "<eval_with_key>"))


def innermost_in(traceback: str) -> Origin | None:
    frames = [Origin(path, int(line)) for path, line in _FRAME.findall(traceback) if is_users(path)]
    return frames[-1] if frames else None


def origin_of(node: torch.fx.Node) -> Origin | None:
    return node.meta.get("kiln_origin") or innermost_in(node.meta.get("stack_trace") or "")


@contextlib.contextmanager
def assume(origin: Origin | None) -> Iterator[None]:
    """For interpreters, whose own frames say nothing about the user's code."""
    token = _assumed.set(origin)
    try:
        yield
    finally:
        _assumed.reset(token)


def _origins_by_instruction(frame: FrameType) -> list[Origin | None]:
    """If the frame runs a GraphModule's generated code, the origin of each instruction's node."""
    module, origins = frame.f_locals.get("self"), list[Origin | None]()
    if not isinstance(module, torch.fx.GraphModule):
        return origins
    nodes = list(module.graph.nodes)
    for start, end, line in frame.f_code.co_lines():
        index = (module._lineno_map or {}).get(line and line - module._prologue_start)
        origins += [None if index is None else origin_of(nodes[index])] * ((end - start) // 2)
    return origins


class Finder:
    def __init__(self) -> None:
        self._generated: dict[tuple[str, str], list[Origin | None]] = {}

    def _behind_generated(self, frame: FrameType) -> Origin | None:
        # Reading such a frame's locals or its line takes time in proportion to the graph.
        if (key := (frame.f_code.co_filename, frame.f_code.co_name)) not in self._generated:
            self._generated[key] = _origins_by_instruction(frame)
        origins = self._generated[key]
        return origins[frame.f_lasti // 2] if origins else None

    def find(self) -> Origin | None:
        if assumed := _assumed.get():
            return assumed
        frame: FrameType | None = sys._getframe(1)
        while frame:
            path = frame.f_code.co_filename
            if is_users(path):
                return Origin(path, frame.f_lineno)
            if path.startswith("<eval_with_key>") and (origin := self._behind_generated(frame)):
                return origin
            frame = frame.f_back
        return None


def warn(message: str) -> None:
    """At the user's own call."""
    level, frame = 2, sys._getframe(1)
    while frame.f_back and not is_users(frame.f_code.co_filename):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def record_origins() -> None:
    """Call this inside make_fx. Its own stack traces keep only functions named `forward`."""
    mode = get_proxy_mode()
    assert mode is not None
    graph = mode.tracer.graph
    create_node, finder = graph.create_node, Finder()

    def create_with_origin(*args: Any, **kwargs: Any) -> torch.fx.Node:
        node = create_node(*args, **kwargs)
        if node.op == "call_function":
            node.meta["kiln_origin"] = finder.find()
            node.meta["kiln_is_derived"] = mode.decomp_layers > 0
        return node

    graph.create_node = create_with_origin  # type: ignore[method-assign]

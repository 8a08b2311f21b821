"""Answers `torch.compiler.is_compiling()`, which libraries ask before they branch on a tensor's value.

Code that is told yes may compute something else than in eager, or use ops that suit only Inductor. So the
answer is eager's until a trace fails. Then the line that asked gets a yes, and the model is traced again.
"""

import contextlib
import contextvars
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import TypeVar

import torch
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy

from ...errors import CaptureError
from .origins import is_users

Result = TypeVar("Result")
Line = tuple[CodeType, int]


class _Answers:
    def __init__(self) -> None:
        self.yes: set[Line] = set()
        self.is_always_yes = False
        self.told_no: dict[CodeType, int] = {}
        """For each function, the last line that asked in vain, itself or through the functions it called."""
        self.blamed: Line | None = None

    def answer(self, asking: FrameType) -> bool:
        lines = [(x.f_code, line) for x, line in traceback.walk_stack(asking)]
        lines = [x for x in lines if is_users(x[0].co_filename)]
        if self.is_always_yes or not self.yes.isdisjoint(lines):
            return True
        self.told_no.update(lines)
        return False

    def suspect(self, functions: Iterable[CodeType]) -> Line | None:
        """`functions` were running when something went wrong, the innermost first."""
        return next(((code, self.told_no[code]) for code in functions if code in self.told_no), None)


_answers = contextvars.ContextVar[_Answers | None]("answers", default=None)


def _answer() -> bool:
    if torch.compiler._is_compiling_flag or (answers := _answers.get()) is None:
        return torch.compiler._is_compiling_flag
    asking = sys._getframe(1)
    # PyTorch has older names for the question, and its own code needs no yes.
    while asking.f_back and asking.f_code.co_name == "is_compiling":
        asking = asking.f_back
    return is_users(asking.f_code.co_filename) and answers.answer(asking)


def _new_body() -> CodeType:
    def is_compiling(*, answer: Callable[[], bool]) -> bool:
        return answer()

    # Dynamo, which runs torch.cond and perhaps another thread's model, must not compile this.
    set_code_exec_strategy(is_compiling.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return is_compiling.__code__


_BODY = _new_body()
# PyTorch's own body ignores this. It stays, since another thread may be entering ours as it is taken out.
torch.compiler.is_compiling.__kwdefaults__ = {"answer": _answer}


@contextlib.contextmanager
def answered() -> Iterator[None]:
    """The model is called within this. PyTorch's flag would hold for every thread, and so stays as it is.

    The function keeps its identity, for code that has imported it by name.
    """
    function = torch.compiler.is_compiling
    native, function.__code__ = function.__code__, _BODY
    try:
        yield
    finally:
        function.__code__ = native


def suspect() -> Line | None:
    """The line to `blame` if what the model does now proves to be untraceable."""
    if (answers := _answers.get()) is None:
        return None
    return answers.suspect(x.f_code for x, _ in traceback.walk_stack(sys._getframe(1)))


def blame(line: Line | None) -> None:
    if answers := _answers.get():
        answers.blamed = line


def _running_at(error: BaseException) -> list[CodeType]:
    return [x.f_code for x, _ in traceback.walk_tb((error.__cause__ or error).__traceback__)][::-1]


def answering_as_needed(trace: Callable[[], Result]) -> Result:
    """Repeats `trace` with more answers of yes for as long as that gets it further, and at last with all."""
    token = _answers.set(answers := _Answers())
    try:
        previous = None
        while True:
            answers.told_no, answers.blamed = {}, None
            try:
                return trace()
            except CaptureError as error:
                if not answers.told_no:
                    raise
                line = answers.blamed or answers.suspect(_running_at(error))
                if line is None or line in answers.yes or str(error) == previous:
                    answers.is_always_yes = True
                    with contextlib.suppress(CaptureError):
                        return trace()
                    raise
                answers.yes.add(line)
                previous = str(error)
    finally:
        _answers.reset(token)

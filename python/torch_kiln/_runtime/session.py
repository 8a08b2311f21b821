"""Code that is loaded on a device, with its weights."""

import threading
from collections.abc import Sequence
from typing import Any

import iree.runtime as iree

from .convention import Convention
from .devices import Device
from .lending import Loan
from .workspace import Workspace, argument_list


class Session:
    def __init__(
        self,
        device: Device,
        loan: Loan,
        context: Any,
        function: Any,
        workspace: Workspace | None,
        convention: Convention,
    ) -> None:
        self.device, self.context, self.workspace = device, context, workspace
        self._function, self._convention = function, convention
        self._lock = threading.Lock()
        """A context runs one call at a time."""
        device.adopt(self, loan)

    def invoke(self, passed: Sequence[Any]) -> Any:
        """The caller's references outlive the call, so that no thread of IREE's frees a Python object."""
        with self._lock:
            if not self.workspace:
                return self._invoke(passed)
            self.workspace.measure(passed)
            block = self.workspace.take()
            try:
                return self._invoke([*passed, block])
            finally:
                self.workspace.give_back(block)

    def _invoke(self, passed: Sequence[Any]) -> Any:
        results = iree.VmVariantList(len(self._convention.outputs) + 1)
        self.device.invoke(self.context, self._function, argument_list(passed), results)
        return results

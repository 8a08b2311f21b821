"""Lends weights to IREE, which gives them back without the GIL.

One of its threads may do that after the call has returned. Python crashes if that frees the object.
"""

import _thread
import ctypes
import time
from collections.abc import Callable

import numpy as np

from .._support.forks import kept_forever

_OPEN_LOANS: set["Loan"] = kept_forever(set())
_SECONDS_BETWEEN_LOOKS = 0.05


class Loan:
    """It has the last reference to all that it lends."""

    def __init__(self, as_bytes: Callable[[np.ndarray], np.ndarray]) -> None:
        self._as_bytes = as_bytes
        self._lent: list[memoryview] = []
        self._counts: list[ctypes.c_ssize_t] = []
        _OPEN_LOANS.add(self)

    def lend(self, weight: np.ndarray) -> memoryview:
        self._lent.append(view := self._as_bytes(weight).data)
        # sys.getrefcount would itself change the count while IREE does.
        self._counts.append(ctypes.c_ssize_t.from_address(id(view)))
        return view

    def _is_out(self) -> bool:
        return any(count.value > 1 for count in self._counts)

    def _close_once_returned(self) -> None:
        while self._is_out():
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        _OPEN_LOANS.discard(self)
        self._counts.clear()
        self._lent.clear()

    def close(self) -> None:
        """Frees the weights as soon as IREE has let go of them."""
        if self._is_out():
            # This runs in finalisers, where `threading` could wait for a lock that its own thread holds.
            _thread.start_new_thread(self._close_once_returned, ())
        else:
            self._close_once_returned()

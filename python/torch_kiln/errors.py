"""Everything that torch-kiln raises."""


class KilnError(RuntimeError):
    """The base of all errors of torch-kiln."""


class ArgumentError(KilnError, ValueError):
    """An option, or an argument of a compiled model, is not acceptable."""


class CaptureError(KilnError):
    """The model could not be turned into a graph."""


class LoweringError(KilnError):
    """The graph holds operations that cannot be lowered. The message lists them all."""


class ExecutionError(KilnError):
    """A check failed while a compiled model ran, where eager PyTorch would raise too."""


class _IndexOutOfRangeError(ExecutionError, IndexError):
    """Also an IndexError, which is what callers of eager code catch."""

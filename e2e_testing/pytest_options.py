import os
import shutil
import tempfile

import pytest

from torch_kiln import DeviceError
from torch_kiln._runtime.hardware import cuda_gpus


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--exhaustive", action="store_true", help="also run the tests that CI only samples")


def pytest_configure(config: pytest.Config) -> None:
    """Each run starts with an empty cache, which its workers share, and leaves the user's alone."""
    if "KILN_CACHE_DIR" not in os.environ:
        folder = os.environ["KILN_CACHE_DIR"] = tempfile.mkdtemp(prefix="kiln-cache-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not config.getoption("exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
    try:
        cuda_gpus()
    except DeviceError as error:
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason=f"needs an NVIDIA GPU: {error}"))

"""What the benchmark runs on."""

import re
from pathlib import Path
from typing import Any

from torch_kiln._compiler.backend.targets import toolchain_for
from torch_kiln._runtime.hardware import thread_count


def description() -> dict[str, Any]:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {"cpu": name and name[1], "target": toolchain_for("cpu").target.name, "threads": thread_count()}

"""Checks CUDA code without a GPU."""

import re
import shutil
import subprocess
import tempfile
from typing import NamedTuple

from torch_kiln import Executable
from torch_kiln._runtime.code import Code

# CUDA 13 no longer assembles for older GPUs, and PTX is valid for every later one.
_OLDEST_ASSEMBLED = 75
# IREE's runtime loads no kernel with more.
_MOST_BUFFERS = 16


def ptx_of(compiled: Executable | Code) -> list[str]:
    binary = bytes((compiled if isinstance(compiled, Code) else compiled._main_program().code).binary)
    return [text.decode() for text in re.findall(rb"\.version \d+\.\d+\s+\.target sm_[^\0]*", binary)]


class Usage(NamedTuple):
    """Of one thread of a kernel."""

    registers: int
    spilled_bytes: int


def usage_of(compiled: Executable | Code, gpu: str = "sm_80") -> dict[str, Usage]:
    """By kernel, as ptxas reports it."""
    found = {}
    for text in ptx_of(compiled):
        with tempfile.TemporaryDirectory() as folder:
            command = ["ptxas", f"-arch={gpu}", "-v", "-o", f"{folder}/out.cubin", "-"]
            report = subprocess.run(command, input=text, capture_output=True, text=True, check=True).stderr
        entries = r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers"
        for name, spilled, registers in re.findall(entries, report, re.DOTALL):
            found[name] = Usage(int(registers), int(spilled))
    return found


def assemble(compiled: Executable | Code) -> str:
    """Returns the PTX, which must pass ptxas if that is installed."""
    modules = ptx_of(compiled)
    for parameters in re.findall(r"\.entry \w+\(([^)]*)\)", "".join(modules)):
        assert parameters.count(".ptr") <= _MOST_BUFFERS
    for text in modules if shutil.which("ptxas") else []:
        capability = max(int(re.search(r"\.target sm_(\d+)", text)[1]), _OLDEST_ASSEMBLED)
        with tempfile.TemporaryDirectory() as folder:
            command = ["ptxas", f"-arch=sm_{capability}", "-O0", "-o", f"{folder}/out.cubin", "-"]
            done = subprocess.run(command, input=text, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    return "\n".join(modules)

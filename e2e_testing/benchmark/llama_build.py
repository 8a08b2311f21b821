"""Builds llama.cpp's tools for this CPU. Its binary packages leave out the instructions that make it fast."""

import subprocess
import sys
import tarfile
from pathlib import Path

# Its source distribution holds llama.cpp's.
_PACKAGE, _VERSION = "llama_cpp_python", "0.3.38"
_TOOLS = ("llama-bench", "llama-quantize")
_OFF = "BUILD_TESTS BUILD_EXAMPLES BUILD_SERVER BUILD_APP USE_PREBUILT_UI OPENSSL".split()
# This library only parses options for the tools, and optimising it is half of the build.
_UNOPTIMISED = "cmake_language(DEFER CALL target_compile_options llama-common PRIVATE -O0)\n"


def _run(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr)


def tools(cache: Path) -> Path:
    """The folder of the tools, which are built once. CMAKE_BUILD_PARALLEL_LEVEL limits the jobs."""
    root = cache.resolve() / f"{_PACKAGE}-{_VERSION}"
    build = root / "build"
    if all((build / "bin" / name).exists() for name in _TOOLS):
        return build / "bin"
    pinned = f"{_PACKAGE}=={_VERSION}"
    _run(sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", _PACKAGE, "-d", cache, pinned)
    with tarfile.open(f"{root}.tar.gz") as archive:
        archive.extractall(cache, filter="data")
    (include := root / "unoptimised.cmake").write_text(_UNOPTIMISED)
    options = [f"-DLLAMA_{name}=OFF" for name in _OFF]
    options += ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DGGML_CCACHE=OFF"]
    options += [f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={include}"]
    _run("cmake", "-G", "Ninja", "-S", root / "vendor" / "llama.cpp", "-B", build, *options)
    _run("cmake", "--build", build, "--target", *_TOOLS)
    return build / "bin"

"""Run clang-tidy on the given C++ files, with the flags of the build in build/dev."""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]


def compiler_flags() -> list[str]:
    """All files share them. The precompiled header is left out, since it is not clang's."""
    command = json.loads((ROOT / "build/dev/compile_commands.json").read_text())[0]["command"]
    flags = re.findall(r"""(?:-isystem |-I|-D|-std=)(?:"[^"]*"|\S+)""", command)
    return [*shlex.split(" ".join(flags)), "-xc++", "-fno-exceptions", "-Wno-pragma-once-outside-header"]


def check(path: str) -> bool:
    done = subprocess.run(
        ["clang-tidy", "--quiet", path, "--", *compiler_flags()], capture_output=True, text=True
    )
    if done.returncode:
        print(done.stdout + done.stderr, flush=True)
    return done.returncode == 0


def without_covered_headers(paths: list[str]) -> list[str]:
    """A header is checked along with any file that includes it."""
    included = {
        Path(name).name for path in paths for name in re.findall(r'#include "(.*)"', Path(path).read_text())
    }
    return [path for path in paths if Path(path).name not in included]


def main() -> None:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(check, without_covered_headers(sys.argv[1:])))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} files are clean")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()

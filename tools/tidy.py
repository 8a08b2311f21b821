"""Run clang-tidy on the given folders, or on all, with the flags of the build in build/dev.

Parsing MLIR's headers is most of its time, so it sees each folder's files joined into one.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]


def compiler_flags() -> list[str]:
    """All files share them. The precompiled header is left out, since it is not clang's."""
    command = json.loads((ROOT / "build/dev/compile_commands.json").read_text())[0]["command"]
    flags = re.findall(r"""(?:-isystem |-I|-D|-std=)(?:"[^"]*"|\S+)""", command)
    return [*shlex.split(" ".join(flags)), "-fno-exceptions"]


def check(folder: Path) -> bool:
    lines = [
        (f"{path}:{number}:", text)
        for path in sorted(folder.glob("*.cpp"))
        for number, text in enumerate(path.read_text().splitlines(), 1)
    ]
    if not lines:
        sys.exit(f"{folder} holds no .cpp file")
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as joined:
        print(*(text for _, text in lines), sep="\n", file=joined, flush=True)
        command = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", joined.name]
        done = subprocess.run(
            [*command, "--", f"-I{folder}", *compiler_flags()], capture_output=True, text=True
        )
    if done.returncode:
        place = re.compile(rf"{re.escape(joined.name)}:(\d+):")
        print(place.sub(lambda found: lines[int(found[1]) - 1][0], done.stdout + done.stderr), flush=True)
    return done.returncode == 0


def main() -> None:
    everywhere = sorted({path.parent for top in ("lib", "tools") for path in (ROOT / top).rglob("*.cpp")})
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(check, [Path(name).resolve() for name in sys.argv[1:]] or everywhere))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} folders are clean")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()

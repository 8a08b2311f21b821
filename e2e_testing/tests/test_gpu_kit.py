"""The kit runs on whatever Vulkan device there is, with no torch-kiln but its own."""

import functools
import json
import os
import subprocess
import sys
import sysconfig

import torch

from .. import cases  # noqa: F401
from ..gpu_kit.pack import compiled_for, pack_case, pack_model, pack_runner
from ..gpu_kit.storage import read_job, write_job
from ..harness.framework import CASES


class Fatal:
    def __reduce__(self):
        return os.abort, ()


def test_kit_checks_times_and_goes_on_past_failures(tmp_path):
    for folder in "cases", "models":
        (tmp_path / folder).mkdir()
    pack_runner(tmp_path, sysconfig.get_python_version())
    pack_case(path := tmp_path / "cases/bmm.xz", CASES["bmm_dynamic"], {"vulkan": "baseline"})
    job = read_job(path)
    job.calls[-1].results[0].add_(0.01)
    write_job(tmp_path / "cases/altered.xz", job, {})
    write_job(tmp_path / "cases/aborts.xz", Fatal(), {})
    model = torch.nn.Sequential(torch.nn.Conv2d(64, 128, 3), torch.nn.BatchNorm2d(128)).eval()
    compilers = {"vulkan": functools.partial(compiled_for, backend="vulkan", target="baseline")}
    path = tmp_path / "models/layer.xz"
    pack_model(path, model, lambda: torch.randn(1, 64, 4, 4), torch.float32, compilers)
    assert path.stat().st_size < model[0].weight.nbytes / 4

    # Without site.py, the installed torch-kiln cannot be found.
    command = [sys.executable, "-S", "run.py", "--skip=cuda", "--skip=torch.compile"]
    variables = os.environ | {"PYTHONPATH": sysconfig.get_path("platlib")}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    jobs = json.loads((tmp_path / "report.json").read_text())["jobs"]
    assert {name: job["status"] for name, job in jobs.items()} == {
        "cases/aborts-vulkan": "crash",
        "cases/altered-vulkan": "wrong",
        "cases/bmm-vulkan": "pass",
        "models/layer": "pass",
    }
    assert jobs["models/layer"]["milliseconds"].keys() == {"eager", "vulkan"}

# ruff: noqa: F821
import os
import shutil
import sysconfig
from pathlib import Path

import lit.formats

config.name = "torch-kiln"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.test_source_root = str(Path(__file__).parent)
config.test_exec_root = str(Path(__file__).parents[1] / "build" / "lit")
config.environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
config.substitutions += [
    ("FileCheck", "filecheck"),
    ("%to-tosa", "kiln-opt --torch-backend-to-tosa-backend-pipeline"),
    ("%to-linalg", "kiln-opt --split-input-file --torch-backend-to-linalg-on-tensors-backend-pipeline"),
]

if stock := shutil.which("mlir-opt-22") or shutil.which("mlir-opt"):
    config.available_features.add("stock-mlir-opt")
    config.substitutions.append(("%stock-mlir-opt", stock))

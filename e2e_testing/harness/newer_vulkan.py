"""The lavapipe that tools/setup fetches, which has cooperative matrices, and Khronos's validation layers."""

import json
import sys
from pathlib import Path

PREFIX = Path(sys.prefix, "lavapipe")


def _relocated(manifest: Path, section: str, folder: Path) -> Path:
    content = json.loads(manifest.read_text())
    content[section]["library_path"] = str(PREFIX / "lib" / Path(content[section]["library_path"]).name)
    (path := folder / manifest.name).write_text(json.dumps(content))
    return path


def variables(folder: Path) -> dict[str, str]:
    """For a process that should use both. It prints each rule that is broken."""
    (layers := folder / "layers").mkdir()
    _relocated(PREFIX / "share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json", "layer", layers)
    return {
        "VK_DRIVER_FILES": str(_relocated(next(PREFIX.glob("share/vulkan/icd.d/lvp*")), "ICD", folder)),
        "VK_LAYER_PATH": str(layers),
        # The layer needs a newer one than torch would load.
        "LD_PRELOAD": str(PREFIX / "lib/libstdc++.so.6"),
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "VK_KHRONOS_VALIDATION_VALIDATE_SYNC": "true",
        # It then says that it is active.
        "VK_KHRONOS_VALIDATION_REPORT_FLAGS": "error,info",
    }

"""Install one of the pinned sets of packages from conda-forge into a cache folder, and print that folder."""

import asyncio
import hashlib
import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path

_SUBDIRS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
_LIBSTDCXX = {"libstdcxx ==15.2.0": "78668020064fdaa27e9ab65cd2997e2c837b564ab26ce3bf0e58a2ce1a525c6e"}
# Match spec -> SHA-256. The solver is not run: the static archives need none of
# the packages' dependencies, and each set lists what its programs load.
PINNED = {
    "mlir": {
        "mlir ==22.1.0": "56e876dbc3e12993593b81cdf67d36fde242e59a746126a32f7dcf9fcfce69ef",
        "llvmdev ==22.1.0": "514787ea82331032c025b7c225c130158772a507f4fde6310a48c138d5789044",
        **_LIBSTDCXX,
    },
    # Debian 12's is older than cooperative matrices.
    "spirv-tools": {
        "spirv-tools ==2026.4": "a24d01b6ebb6050734eb305ed08ba194b40f0d6682244485bb94f9c5f3588095",
        **_LIBSTDCXX,
    },
    # For its ptxas. CUDA 13's no longer knows the older GPUs.
    "cuda": {
        "cuda-nvcc-tools ==12.9.86": "0e849be7b5e4832ca218ec2c48a9ba3a15a984f629e2e54f38a53f4f57220341",
    },
    # Debian 12's has no cooperative matrices. These are the driver, the layers, and what they load.
    "lavapipe": {
        "icu ==78.3": "9f07834f0c546ab14d885ce0366285f61f44e326c0edd1fc63b8294e113ae432",
        "libdrm ==2.4.129": "ea46b0ca0fa16af1f8b329b740e6cd8b4577c5378fa8717b28a885f70668633d",
        "libexpat ==2.8.5": "6de73033a7c5f712c9c5a54124e4581e025691029835e5bceaf10a333a7e7bc0",
        "libffi ==3.7.0": "c8c7583ef063bc3c430f1d48298e5ad24f796a35c22ed5b14183325825a61106",
        "libgcc ==16.2.0": "e031634c3a928f9594eba868bc46ef5230d6571a364a0c63215b06c4563bfcea",
        "libiconv ==1.18": "f943117edb9cd4d9c61cc972eee5a34291dc55ea7a6e9e38da104995841cbcb6",
        "libllvm23 ==23.1.3": "7ce347e2da1502442d4df406101cfaf429927b7a9410badadd3f147d3cbf2d00",
        "libllvmspirv23 ==23.1.1": "e6f6bdd822098bb6703601650e29e134b3c3e0ae00a59d206c2afd433f187611",
        "liblzma ==5.8.3": "9787df8c22a59c9a70d3e5a10db9ad663485e75e9ccc3f09bd092cb7b95e0dab",
        "libpciaccess ==0.19": "addc80c69d362a9e6c40305c493139a8e9ee504b2f45a6687dbdaa9da3c6183c",
        "libstdcxx ==16.2.0": "fa7018298629fc429971fffd6ecba3d27a7b02e4e890d6a93ea01ffebe8cb745",
        "libxcb ==1.17.0": "7b49e6fd2a584b7f072943e6adf4149677af5121246975278804782d37752837",
        "libxml2-16 ==2.15.4": "d1906463070c21f3215cd5de93164f31c44d5bac6ae9b5d8f5adf42b1e304039",
        "libzlib ==1.3.2": "eb8a0db0aa570124f7d2a93d7c7f596e3390df5e047818d873baad32985fc736",
        "mesa-lavapipe ==26.2.3": "b33364c47fb374dd6ddd8aa01ad811bd5b658a6427cefd2a14a5e11474390e18",
        "spirv-tools ==2026.4": "a24d01b6ebb6050734eb305ed08ba194b40f0d6682244485bb94f9c5f3588095",
        "vulkan-validation-layers ==1.4.341.0": (
            "cba0a22b89fb23c307bb5c742fe15934cfcc82f8bd10a35731e77185b716adf7"
        ),
        "wayland ==1.26.0": "df65b987979e6d7f88e756494da5a230d4f2d08d17437d04eecd35559c3a04e4",
        "xorg-libx11 ==1.8.13": "68053eebfa9f0d91666786c8fb5839d989aa9b869add92cb8815228bb2d7302c",
        "xorg-libxau ==1.0.12": "3ec065b94554dc48a4ca582a960a5484bc166b26e83ce0954653e08d17e8bd53",
        "xorg-libxdmcp ==1.1.5": "8a095df9bc1d2e50f2504ce8858a047ae29ea634aad6cc0b43298c63361da6d9",
        "xorg-libxext ==1.3.7": "aa9bbe8b278aacc194e280ff5037f9f9a1f2c5b33ed97de8e7f01cfbe90dda43",
        "xorg-libxrandr ==1.5.5": "05a7f25d7f7f5cd32b27a019233ece97167fd8ade255bc13a0e49e53387f4c30",
        "xorg-libxrender ==0.9.12": "6901f91d398811e4ec89d7e20a69abac02a7bfebfaf073338b7ea3d1a99685b7",
        "xorg-libxshmfence ==1.3.3": "c0830fe9fa78d609cd9021f797307e7e0715ef5122be3f784765dad1b4d8a193",
        "zstd ==1.5.7": "47d682b9f6d6ec9eb1a6e6c3e75ea6273e899e78fb7fc59f81d39745009fbc60",
    },
}


def cached_prefix(name: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    pins = hashlib.sha256("".join(PINNED[name].values()).encode()).hexdigest()[:8]
    return cache / "torch-kiln" / f"{name}-{pins}"


async def install(packages: dict[str, str], subdir: str, prefix: Path, downloads: Path) -> None:
    import rattler

    gateway = rattler.Gateway(cache_dir=downloads)
    chosen = []
    for spec, checksum in packages.items():
        found = await gateway.query(["conda-forge"], [subdir], [spec], recursive=False)
        # The checksums are those of x86-64's builds. Arm takes the last build of the same version.
        builds = [
            x for records in found for x in records if subdir != "linux-64" or x.sha256.hex() == checksum
        ]
        if not builds:
            sys.exit(f"conda-forge lacks the pinned build of '{spec}' for {subdir}")
        chosen.append(max(builds, key=lambda record: record.build_number))
    # rattler checks each download against its record's checksum.
    await rattler.install(chosen, prefix, cache_dir=downloads, show_progress=False)


def main() -> None:
    (name,) = sys.argv[1:]
    subdir = _SUBDIRS.get(platform.machine())
    if sys.platform != "linux" or subdir is None:
        advice = "Set KILN_MLIR_DIR to an installed MLIR 22." if name == "mlir" else "The tests do without."
        sys.exit(f"The pinned {name} is for Linux on x86-64 or aarch64. {advice}")
    prefix = cached_prefix(name)
    if not prefix.exists():
        prefix.parent.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(dir=prefix.parent))
        try:
            asyncio.run(install(PINNED[name], subdir, staging / "prefix", staging / "downloads"))
            if not prefix.exists():  # Another build may have finished first.
                (staging / "prefix").rename(prefix)
        finally:
            shutil.rmtree(staging)
    print(prefix, flush=True)


if __name__ == "__main__":
    main()

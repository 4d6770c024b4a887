"""Compiles the CPU kernels for this Python, which has not installed Octavo, and puts them beside their source.

python -m benchmarks.gpu.build_native
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

_ROOT = Path(__file__).parents[2]


def main() -> None:
    build = _ROOT / "build" / f"gpu-native-{sys.implementation.cache_tag}"
    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # where pip puts cmake and ninja
    nanobind = subprocess.check_output([sys.executable, "-m", "nanobind", "--cmake_dir"], text=True).strip()
    options = ["-DCMAKE_BUILD_TYPE=Release", f"-DPython_EXECUTABLE={sys.executable}", f"-Dnanobind_DIR={nanobind}"]
    subprocess.run(["cmake", "-S", _ROOT, "-B", build, "-G", "Ninja", *options], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    built = build / f"_native{sysconfig.get_config_var('EXT_SUFFIX')}"
    # Other stages are running, and none may import half of it.
    copied = Path(shutil.copy(built, build / "copy"))
    copied.replace(_ROOT / "engine" / "kernels" / "cpu" / built.name)


if __name__ == "__main__":
    main()

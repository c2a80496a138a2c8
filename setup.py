"""Has CMake build libcupola and cupola._C against the installed torch."""

import contextlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class BuildWithCMake(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        if shutil.which("cmake") is None:
            sys.exit("cupola: the build needs CMake 3.22 or later; run `pip install cmake ninja`")
        package = Path(self.get_ext_fullpath("cupola._C")).resolve().parent
        generator = ["-G", "Ninja"] if shutil.which("ninja") else []
        settings = [f"-DPython_EXECUTABLE={sys.executable}", f"-DCUPOLA_PACKAGE_DIR={package}", "-DCUPOLA_TESTS=OFF"]
        # The folder may remember another environment's Python.
        Path(self.build_temp, "CMakeCache.txt").unlink(missing_ok=True)
        subprocess.run(["cmake", "-S", ROOT, "-B", self.build_temp, *generator, *settings], check=True)
        jobs = os.environ.get("MAX_JOBS", str(len(os.sched_getaffinity(0))))
        subprocess.run(["cmake", "--build", self.build_temp, "-j", jobs], check=True)


def torch_requirement() -> str:
    """A build works with the one minor version of torch that it was made for. The source suits any from the oldest."""
    if "sdist" not in sys.argv:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # Then CMake says what is missing.
            major, minor = importlib.metadata.version("torch").split(".")[:2]
            return f"torch=={major}.{minor}.*"
    return "torch>=2.11"


def check_setuptools() -> None:
    """With --no-build-isolation pip ignores what pyproject.toml requires, and Python 3.11 comes with setuptools 65."""
    reads_pyproject = int(importlib.metadata.version("setuptools").split(".")[0]) >= 61
    makes_wheels = importlib.util.find_spec("setuptools.command.bdist_wheel") or importlib.util.find_spec("wheel")
    if not (reads_pyproject and makes_wheels):
        sys.exit("cupola: this setuptools is too old for the build; run `pip install 'setuptools>=70.1'`")


if {"dist_info", "bdist_wheel", "editable_wheel"} & set(sys.argv):
    check_setuptools()

# `make build` has put the libraries in python/cupola already, so `make develop` sets this.
prebuilt = os.environ.get("CUPOLA_PREBUILT") == "1"
setup(
    license="MIT",
    install_requires=[torch_requirement()],
    ext_modules=[] if prebuilt else [Extension("cupola._C", sources=[])],
    cmdclass={"build_ext": BuildWithCMake},
)

"""Builds examples/cpp as a user would, against the installed package, and runs it with no Python."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cupola

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "cpp"

pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")


def run(*command, **settings):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def number_on_ones(output):
    return float(re.search(r"on ones: (\S+)", output)[1])


@pytest.mark.skipif(not (ROOT / "build" / "cmake_install.cmake").exists(), reason="needs the build folder")
@pytest.mark.skipif(not hasattr(cupola._C, "lower_torchscript"), reason="built without TorchScript")
def test_the_example_runs_against_the_installed_package(tmp_path):
    run("cmake", "--install", ROOT / "build", "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved here")
    build = tmp_path / "build"
    run(
        "cmake", "-S", EXAMPLE, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--as-needed"
    )
    run("cmake", "--build", build)
    expected = number_on_ones(run(sys.executable, EXAMPLE / "make_models.py", cwd=tmp_path))

    bare = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    runs = [("example", "block.cupola")] + [("run_torchscript", "block.pt")] * hasattr(torch.jit, "script")
    for program, model in runs:
        libraries = run("ldd", build / program, env=bare)
        assert f"{prefix}/" in libraries
        assert not re.search(r"lib(torch_)?python", libraries)
        assert number_on_ones(run(build / program, tmp_path / model, env=bare)) == pytest.approx(expected, abs=1e-4)

    for level, speaks in (("info", True), ("", False)):
        command = [build / program, tmp_path / model]
        done = subprocess.run(command, env=bare | {"CUPOLA_LOG": level}, capture_output=True, text=True, check=True)
        assert ("cupola: planned a graph" in done.stderr) == speaks


def test_the_python_package_is_a_cmake_package(tmp_path):
    (tmp_path / "main.cpp").write_text(
        "#include <cupola/options.h>\nint main() { return cupola::option_table().empty(); }\n"
    )
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\nproject(User CXX)\nfind_package(Cupola REQUIRED)\n"
        "add_executable(main main.cpp)\ntarget_link_libraries(main Cupola::cupola)\n"
    )
    run("cmake", "-S", tmp_path, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={cupola.cmake_prefix_path}")
    run("cmake", "--build", tmp_path)
    run(tmp_path / "main")
    assert f"{Path(cupola.__file__).parent}/libcupola.so" in run("ldd", tmp_path / "main")

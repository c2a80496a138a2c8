"""Each folder may include only the ones below it, so the compiler proper stays free of torch."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["ir", "scheduler", "kernels", "runtime", "backend", "python"]
TORCH = {"c10", "ATen"}
ALLOWED = {
    "ir": {"ir"},
    "scheduler": {"ir", "scheduler"},
    "kernels": {"ir", "scheduler", "kernels"},
    "runtime": {"ir", "scheduler", "kernels", "runtime", "include", *TORCH},
    "backend": {"ir", "scheduler", "kernels", "runtime", "backend", "include", *TORCH, "torch"},
    "include": {"include", *TORCH, "torch"},
    "python": {*LAYERS, "include", *TORCH, "torch", "pybind11"},
}
CHECKED = set().union(*ALLOWED.values()) | {"test", ".."}
# Each of these costs many seconds in every file that includes it.
TOO_WIDE = {"torch/torch.h", "torch/extension.h", "torch/script.h", "ATen/ATen.h"}


# LibTorch's C interface belongs with c10 and ATen.
C_INTERFACE = "torch/csrc/stable/c/"


def includes_in(folder):
    paths = [path for pattern in ("*.h", "*.cuh", "*.cpp") for path in (ROOT / folder).rglob(pattern)]
    assert paths
    for path in paths:
        for header in re.findall(r'^\s*#\s*include\s*[<"]([^>"]+)', path.read_text(), re.MULTILINE):
            yield path.relative_to(ROOT), header.replace(C_INTERFACE, "c10/")


def test_nothing_else_depends_on_torchscript():
    users = {path for folder in ("backend", "include") for path, h in includes_in(folder) if "/jit/" in h}
    users |= {path for folder in ALLOWED for path, h in includes_in(folder) if "torchscript" in h}
    assert users
    assert all("torchscript" in str(path) for path in users)


@pytest.mark.parametrize("folder", ALLOWED)
def test_folder_includes_only_what_it_may(folder):
    forbidden = CHECKED - ALLOWED[folder]
    found = [f"{path}: {h}" for path, h in includes_in(folder) if h.split("/")[0] in forbidden or h in TOO_WIDE]
    assert not found

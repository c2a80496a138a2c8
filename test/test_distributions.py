"""What the sdist and a wheel hold. Nothing is compiled here."""

import email
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch

import cupola

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a checkout")


def build(kind, source, folder, **environment):
    command = [sys.executable, "-c", f"from setuptools import build_meta; build_meta.build_{kind}({str(folder)!r})"]
    done = subprocess.run(command, cwd=source, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return next(path for path in folder.iterdir() if path.is_file())


@pytest.fixture(scope="module")
def tracked():
    listing = subprocess.run(["git", "ls-files"], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    return {name for name in listing.splitlines() if (ROOT / name).exists()}


@pytest.fixture(scope="module")
def unpacked(tracked, tmp_path_factory):
    """An sdist, made from a copy so that the checkout stays as it is."""
    source, folder = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("sdist")
    for name in tracked:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    with tarfile.open(build("sdist", source, folder)) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder / f"cupola-{cupola.__version__}"


def test_the_sdist_holds_the_whole_tree_and_suits_any_torch(unpacked, tracked):
    assert {name for name in tracked if not (unpacked / name).exists()} <= {".ci/run", ".gitignore"}
    metadata = email.message_from_string((unpacked / "PKG-INFO").read_text())
    assert metadata.get_all("Requires-Dist") == ["torch>=2.11"]


def test_a_wheel_pins_its_torch_and_holds_the_package(unpacked, tracked, tmp_path):
    with zipfile.ZipFile(build("wheel", unpacked, tmp_path, CUPOLA_PREBUILT="1")) as wheel:
        names = wheel.namelist()
        metadata = email.message_from_bytes(wheel.read(f"cupola-{cupola.__version__}.dist-info/METADATA"))
    assert metadata.get_all("Requires-Dist") == ["torch=={}.{}.*".format(*torch.__version__.split("."))]
    assert metadata["License"] == "MIT"
    assert any(name.endswith("/LICENSE") for name in names)
    assert {name.removeprefix("python/") for name in tracked if name.startswith("python/cupola/")} <= set(names)


def test_cmake_has_the_same_version():
    config = Path(cupola.__file__).parent / "cmake" / "CupolaConfigVersion.cmake"
    assert f'set(PACKAGE_VERSION "{cupola.__version__}")' in config.read_text()

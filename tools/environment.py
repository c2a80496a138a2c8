"""Sets up .venv, or $CUPOLA_VENV, for the Makefile. It needs no network where the packages are installed already.

    python3 tools/environment.py [MODULE[=REQUIREMENT] ...] [--optional MODULE[=REQUIREMENT] ...]

It runs under whichever Python the machine has, so it keeps to what Python 3.7 knows.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

VENV = Path(__file__).resolve().parent.parent / os.environ.get("CUPOLA_VENV", ".venv")
PYTHON = str(VENV / "bin" / "python")
CANDIDATES = ["python3", "python", *(f"python3.{minor}" for minor in (12, 13, 11, 14, 10))]

IS_RECENT = "import sys; assert sys.version_info >= (3, 10)"
HAS_HEADERS = "import os, sysconfig; assert os.path.exists(sysconfig.get_path('include') + '/Python.h')"
HAS_TORCH = "import importlib.metadata as m; assert [*map(int, m.version('torch').split('.')[:2])] >= [2, 11]"
PRINT_SITES = "import site; print(*site.getsitepackages(), site.getusersitepackages(), sep='\\n')"


def passes(python: str, code: str) -> bool:
    return subprocess.run([python, "-c", code], capture_output=True, check=False).returncode == 0


def site_folders(python: str) -> list[str]:
    return subprocess.check_output([python, "-c", PRINT_SITES], text=True).splitlines()


def create() -> None:
    names = [os.environ["BASE_PYTHON"]] if os.environ.get("BASE_PYTHON") else CANDIDATES
    pythons = [path for path in map(shutil.which, names) if path and passes(path, f"{IS_RECENT}; {HAS_HEADERS}")]
    if not pythons:
        sys.exit(
            "cupola: found no Python 3.10 or later with its headers. Install one (Debian: python3-dev and "
            "python3-venv), or name one in BASE_PYTHON."
        )
    with_torch = next((python for python in pythons if passes(python, HAS_TORCH)), None)
    if with_torch is None:
        subprocess.run([pythons[0], "-m", "venv", VENV], check=True)
        return
    # --system-site-packages would miss a torch that is itself in a virtual environment.
    pip = ["--without-pip"] if passes(with_torch, "import pip") else []
    subprocess.run([with_torch, "-m", "venv", *pip, VENV], check=True)
    lines = [f"import site; site.addsitedir({folder!r})\n" for folder in site_folders(with_torch)]
    Path(site_folders(PYTHON)[0], "installed_torch.pth").write_text("".join(lines))


def is_present(name: str) -> bool:
    if name in ("cmake", "ninja"):
        return shutil.which(name, path=f"{VENV / 'bin'}:{os.environ['PATH']}") is not None
    if name == "setuptools":  # Older ones need the wheel package.
        return passes(PYTHON, "import setuptools.command.bdist_wheel")
    return passes(PYTHON, f"import importlib.util as u; assert u.find_spec({name!r})")


def install_missing(wanted: list[str]) -> bool:
    pairs = [entry.partition("=")[::2] for entry in wanted]
    missing = [requirement or name for name, requirement in pairs if not is_present(name)]
    command = [PYTHON, "-m", "pip", "install", "--disable-pip-version-check", "--retries", "2", *missing]
    return not missing or subprocess.run(command, check=False).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("required", nargs="*")
    parser.add_argument("--optional", nargs="*", default=[])
    options = parser.parse_args()
    if not os.path.exists(PYTHON):
        if VENV.is_symlink():
            VENV.unlink()
        create()
    if not install_missing(options.required):
        sys.exit("cupola: could not install the packages above")
    if not install_missing(options.optional):
        print("cupola: going on without the packages above; the tests that need them will be skipped")


if __name__ == "__main__":
    main()

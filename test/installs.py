"""Installs a wheel and a git URL into new environments, as docs/building.md says, and uses each with the source gone.

It compiles Cupola twice and downloads torch and a model, so pytest runs it only if named: see `make test-installs`.
"""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
TORCH = "torch=={}.{}.*".format(*importlib.metadata.version("torch").split("."))

# It does not import Cupola, so torch must find the backend by its entry point.
COMPILE = """
import sys, torch
model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.LayerNorm(8)), torch.randn(4, 8)
torch.testing.assert_close(torch.compile(model, backend="cupola")(x), model(x))
print(sys.modules["cupola"].__file__, sys.modules["cupola"].stats()["kernels_compiled"], sep="\\n")
"""


@dataclass
class Environment:
    """A new virtual environment, whose commands see nothing of the checkout's."""

    folder: Path

    def __post_init__(self) -> None:
        subprocess.run([sys.executable, "-m", "venv", self.folder], check=True)

    def attempt(self, *command: str | Path, cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
        home = str(self.folder.parent)
        path = [each for each in os.environ["PATH"].split(":") if not Path(each).is_relative_to(ROOT)]
        variables = {name: text for name, text in os.environ.items() if name not in ("PYTHONPATH", "LD_LIBRARY_PATH")}
        variables["PATH"] = ":".join([str(self.folder / "bin"), *path])
        variables["CUPOLA_CACHE_DIR"] = str(self.folder / "cache")
        # Pip's clone then lies beside ours, and ccache serves the second build from the first.
        variables |= {"TMPDIR": home, "CCACHE_BASEDIR": home}
        return subprocess.run(command, cwd=cwd or home, env=variables, capture_output=True, text=True, check=False)

    def run(self, *command: str | Path, cwd: Path | None = None) -> str:
        done = self.attempt(*command, cwd=cwd)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def build(self, project: Path, folder: Path) -> None:
        prefix = self.run("python", "-c", "import cupola; print(cupola.cmake_prefix_path)").strip()
        self.run("cmake", "-S", project, "-B", folder, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
        self.run("cmake", "--build", folder, "-j", os.environ.get("MAX_JOBS", "1"))

    def check_libraries(self, program: Path) -> None:
        libraries = self.run("ldd", program)
        for name in ("libcupola.so", "libtorch_cpu.so"):
            assert f"{name} => {self.folder}/" in libraries
        assert not re.search(r"lib(torch_)?python", libraries)


def commit_a_copy(source: Path) -> None:
    """Of the tracked files, with their edits."""
    for name in subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines():
        if (ROOT / name).exists():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "--force", "."], ["commit", "-m", "Copy the checkout"]):
        subprocess.run([*git, *words], cwd=source, capture_output=True, check=True)


@pytest.fixture(scope="module")
def installs(tmp_path_factory: pytest.TempPathFactory) -> Iterator[dict[str, Environment]]:
    home = tmp_path_factory.mktemp("installs")
    source, from_git, from_wheel = home / "source", Environment(home / "git"), Environment(home / "wheel")
    commit_a_copy(source)
    from_git.run("pip", "install", TORCH, "setuptools>=70.1", "cmake", "ninja")
    from_git.run("pip", "wheel", "--no-build-isolation", "--no-deps", "-w", "dist", ".", cwd=source)
    from_git.run("pip", "install", "--no-build-isolation", f"git+{source.as_uri()}")
    (wheel,) = source.glob("dist/*.whl")
    from_wheel.run("pip", "install", wheel, "cmake", "ninja")  # The wheel must bring its torch.
    shutil.rmtree(source)
    yield {"wheel": from_wheel, "git": from_git}
    shutil.rmtree(home)  # Pytest would keep both copies of torch.


@pytest.fixture(params=["wheel", "git"])
def user(installs: dict[str, Environment], request: pytest.FixtureRequest) -> Environment:
    return installs[request.param]


def test_a_model_compiles_and_agrees_with_eager(user: Environment) -> None:
    package, kernels = user.run("python", "-c", COMPILE).splitlines()
    assert Path(package).is_relative_to(user.folder)
    assert int(kernels) > 0
    version = user.run("python", "-c", "import importlib.metadata as m; print(m.version('cupola'))")
    assert user.run("python", "-m", "cupola", "--version") == f"cupola {version}"
    assert "failed" not in user.run("python", "-m", "cupola", "doctor")


def test_the_demo_prints_a_short_table(user: Environment) -> None:
    *heading, inference, training = user.run("python", EXAMPLES / "demo.py").splitlines()
    assert len(heading) == 3
    assert re.fullmatch(r"inference .* ms .* ms .*x  yes, within \S+", inference)
    assert re.fullmatch(r"training .* ms .* ms .*x  yes, within \S+", training)


def test_the_cpp_example_agrees_with_eager(user: Environment, tmp_path: Path) -> None:
    def number_on_ones(*command: str | Path) -> float:
        return float(re.findall(r"on ones: (\S+)", user.run(*command, cwd=tmp_path))[0])

    user.build(EXAMPLES / "cpp", tmp_path)
    expected = number_on_ones("python", EXAMPLES / "cpp" / "make_models.py")
    runs = [("example", "block.cupola")] + [("run_torchscript", "block.pt")] * (tmp_path / "block.pt").exists()
    for program, model in runs:
        user.check_libraries(tmp_path / program)
        assert number_on_ones(tmp_path / program, model) == pytest.approx(expected, abs=1e-4)


def test_cpp_generates_eagers_tokens(user: Environment, tmp_path: Path) -> None:
    example = EXAMPLES / "cpp" / "generate"
    user.run("pip", "install", "transformers==5.17.*")
    user.build(example, tmp_path)
    user.check_libraries(tmp_path / "generate")
    printed = user.run("python", example / "export.py", "--model", "distilbert/distilgpt2", cwd=tmp_path)
    told = dict(line.split(": ", 1) for line in printed.splitlines() if ": " in line)
    expected = told["eager's tokens"].split()
    assert len(expected) > 8
    assert user.run(tmp_path / "generate", *told["arguments"].split(), cwd=tmp_path).split() == expected


@pytest.mark.parametrize(
    ("setuptools", "advice"),
    [("setuptools==69.5.1", "pip install 'setuptools>=70.1'"), ("setuptools>=70.1", "has no torch. Install it first")],
)
def test_a_build_says_what_it_lacks(setuptools: str, advice: str, tmp_path: Path) -> None:
    user = Environment(tmp_path / "environment")
    commit_a_copy(tmp_path / "source")
    user.run("pip", "install", setuptools, "cmake", "ninja")
    done = user.attempt("pip", "install", "--no-build-isolation", "--no-deps", tmp_path / "source")
    assert done.returncode != 0
    assert advice in " ".join((done.stdout + done.stderr).split())

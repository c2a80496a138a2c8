"""The example of generation from C++, as a user builds it. It downloads a model, so pytest runs it only if named."""

import os
import re
import subprocess
import sys

import pytest
import torch

import cupola
from test_package import EXAMPLE, ROOT, run


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    build = tmp_path_factory.mktemp("generate")
    run("cmake", "-S", EXAMPLE / "generate", "-B", build, f"-DCMAKE_PREFIX_PATH={cupola.cmake_prefix_path}")
    run("cmake", "--build", build)
    if torch.cuda.is_available():
        assert "CudaGraph" in run("nm", "-C", build / "generate"), "the example found no CUDA headers"
    return build / "generate"


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_cpp_generates_eagers_tokens(name, program, device, tmp_path):
    script = EXAMPLE / "generate" / "export.py"
    printed = run(sys.executable, script, "--model", name, "--device", device, "--output", tmp_path / "model")
    told = dict(line.split(": ", 1) for line in printed.splitlines() if ": " in line)
    bare = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    assert "libpython" not in run("ldd", program, env=bare)
    expected = told["eager's tokens"].split()
    assert len(expected) > 8
    assert run(program, *told["arguments"].split(), env=bare).split() == expected
    for word, complaint in [("sky", "not a whole number: sky\n"), ("999999", "index out of range\n")]:
        if word == "sky" or device == "cpu":  # On a GPU a bad index asserts.
            done = subprocess.run([program, tmp_path / "model", "4", "0", word], capture_output=True, text=True)
            assert (done.returncode, done.stderr) == (1, complaint)


def test_the_page_runs_and_gives_eagers_logits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "language-models.md").read_text(), re.DOTALL):
        exec(block, names)
    model, ids = names["model"], names["ids"]
    expected = model(torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)).logits[:, -1:]
    torch.testing.assert_close(names["logits"], expected, atol=1e-3, rtol=1e-4)
    assert names["token"] == expected.argmax(-1)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        names["decode"](names["token"], torch.tensor([128]))

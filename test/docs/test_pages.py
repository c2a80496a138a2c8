"""Every Python snippet of the docs runs. A page's fixture gives the names that it leaves to the reader."""

import os
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cupola
from docs import snippets
from docs.snippets import ROOT

PAGES = sorted(str(path.relative_to(ROOT)) for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
# The first shows tests of what the reader has yet to add. The second has a test of its own.
NOT_RUN_HERE = "docs/contributing.md", "docs/transformers.md"


def for_quantisation():
    def dequantise(packed, scale):
        return packed.to(scale.dtype) * scale

    return {"dequantise": dequantise, "packed": torch.ones(8, 4, dtype=torch.int8), "scale": torch.rand(4)}


def for_saved_models():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, ids = nn.Embedding(16, 8).to(device), torch.randint(16, (3, 5), device=device)
    first_program, second_program = (torch.export.export(model, (ids[:, :length].clone(),)) for length in (5, 1))
    return locals()


def for_tuning():
    @torch.library.custom_op("cupola_docs::jagged_sum", mutates_args=())
    def jagged_sum(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        return by_segments(values, offsets)

    def by_segments(values, offsets):
        return torch.segment_reduce(values, "sum", offsets=offsets)

    def by_index_add(values, offsets):
        return values.new_zeros(len(offsets) - 1).index_add(0, torch.repeat_interleave(offsets.diff()), values)

    def typical_offsets(values, offsets):
        return torch.linspace(0, len(values), len(offsets)).to(offsets)

    return locals()


NAMES = {
    "docs/quantisation.md": for_quantisation,
    "docs/saved-models.md": for_saved_models,
    "docs/sorts-and-scatters.md": lambda: {"logits": torch.randn(2, 16)},
    "docs/tuning.md": for_tuning,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if page not in NOT_RUN_HERE and snippets.blocks_of(page)])
def test_the_snippets_run(page, tmp_path, monkeypatch, request):
    if page == "docs/cpp.md" and not (hasattr(torch.jit, "script") and hasattr(cupola._C, "lower_torchscript")):
        pytest.skip("needs TorchScript")
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    names = {"torch": torch, "F": F, "cupola": cupola, "x": torch.randn(4, 8), "__name__": __name__}
    names |= {"model": nn.Sequential(nn.Linear(8, 8), nn.ReLU())} | NAMES.get(page, dict)()
    assert list(snippets.run(page, names))
    if page == "docs/start-up.md":
        torch.testing.assert_close(names["y"], names["model"](names["x"]))


def test_the_contributors_snippets_parse():
    assert snippets.parse("docs/contributing.md")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    def anchors(path):
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "code", (ROOT / page).read_text())
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_demo_ends_in_a_table(capsys):
    from examples import demo

    demo.show([demo.Row("inference", eager=3.0, compiled=1.5, distance=1e-7, tolerance=1e-5)])
    row = capsys.readouterr().out.splitlines()[1]
    assert " ".join(row.split()) == "inference 3.00 ms 1.50 ms 2.00x yes, within 1e-07"
    with pytest.raises(SystemExit, match="training"):
        demo.show([demo.Row("training", eager=3.0, compiled=1.5, distance=torch.nan, tolerance=1e-5)])


@pytest.mark.parametrize("status", [0, 3])
def test_a_build_s_output_goes_to_its_log_unless_it_fails(status, tmp_path):
    log, build = tmp_path / "new" / "build.log", f"print('[1/2] compiling'); raise SystemExit({status})"
    command = [sys.executable, ROOT / "tools/logged.py", log, sys.executable, "-c", build]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, log.read_text()) == (status, "[1/2] compiling\n")
    assert str(log) in done.stderr
    assert ("compiling" in done.stdout + done.stderr) == bool(status)


def test_a_terminal_shows_the_build_s_progress_on_one_line(tmp_path):
    command = [sys.executable, ROOT / "tools/logged.py", tmp_path / "log", "printf", r"[1/2] a.cpp\n[2/2] b.cpp\n"]
    ours, theirs = os.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        subprocess.run(command, stderr=terminal, check=True)
        os.write(theirs, b"$ \n")  # Where the shell's prompt would be.
        screen.readline()
        shown = screen.readline().decode().rstrip()
    assert shown.split("\r\033[K") == ["", "cupola: building 1/2", "cupola: building 2/2", "$"]

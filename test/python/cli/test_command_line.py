import json
import os
import subprocess
import sys

import pytest
import torch

import cupola
from cupola.__main__ import main


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUPOLA_CACHE_DIR", str(tmp_path / "it's a cache"))
    monkeypatch.delenv("CUPOLA_CACHE_SIZE", raising=False)
    return tmp_path / "it's a cache" / "kernels"


@pytest.fixture
def ask(capsys):
    def run(*words, status=0):
        assert main([*words, "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return run


def by_name(report):
    return {check["name"]: check for check in report["checks"]}


def test_doctor_runs_a_kernel_on_each_device(folder, ask):
    report = ask("doctor")
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    assert report["ok"]
    assert list(by_name(report)) == ["torch", "backend", "driver", "nvrtc", "compiler", "cache", *devices]
    assert all(by_name(report)[name]["status"] == "ok" for name in ["torch", "compiler", "cache", *devices])
    assert not list(folder.iterdir())


def test_doctor_says_what_to_mend(folder, tmp_path, monkeypatch, capsys):
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    compiler = tmp_path / "old"
    compiler.write_text('#!/bin/sh\necho "old 4.8 knows no $1"\ntest "$1" = --version\n')
    compiler.chmod(0o700)
    monkeypatch.setenv("CUPOLA_CXX", str(compiler))
    assert main(["doctor"]) == 1
    text = capsys.readouterr().out
    for words in "other users can write", "set CUPOLA_CACHE_DIR", "failed   cpu", "knows no -march", "must take C++20":
        assert words in text


def test_cache_shows_prunes_and_clears(folder, ask, capsys):
    assert ask("cache") == {"folder": str(folder), "entries": 0, "bytes": 0, "limit": 1 << 30, "problem": None}
    assert ask("cache", "clear")["removed_entries"] == 0
    assert not folder.parent.exists()

    torch.compile(lambda x: (x * 6101).cummax(0)[0] + 6102, backend=cupola.backend)(torch.ones(4))
    (folder / "notes.txt").write_text("mine")
    full = ask("cache", "show")
    assert full["entries"] == 2
    assert ask("cache", "prune")["removed_entries"] == 0
    pruned = ask("cache", "prune", "--size", str(full["bytes"] - 1))
    assert (pruned["entries"], pruned["bytes"] + pruned["removed_bytes"]) == (1, full["bytes"])
    assert main(["cache", "clear"]) == 0
    assert capsys.readouterr().out.startswith("Removed 1 entry")
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_cache_names_what_stops_it(folder, ask, monkeypatch):
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    assert "other users" in ask("cache")["problem"]
    assert "other users" in ask("cache", "clear", status=1)["error"]
    monkeypatch.setenv("CUPOLA_CACHE_SIZE", "lots")
    assert "CUPOLA_CACHE_SIZE is 'lots'" in ask("cache", status=1)["error"]


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("--help", 0, "doctor"),
        ("doctor --help", 0, "--json"),
        ("cache --help", 0, "prune"),
        ("", 2, "required"),
        ("cache prune --size big", 2, "'big' is not a size"),
        ("cache clear --size 1G", 2, "--size goes with prune"),
    ],
)
def test_help_and_mistakes(line, status, words, folder, capsys):
    with pytest.raises(SystemExit) as stop:
        main(line.split())
    assert stop.value.code == status
    assert words in "".join(capsys.readouterr())


def test_a_closed_pipe_gives_no_traceback(folder):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = subprocess.run([sys.executable, "-m", "cupola", "cache"], stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert "BrokenPipeError" not in done.stderr

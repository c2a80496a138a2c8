"""These tests need a real vLLM, so only `make test-vllm` and `make test-vllm-engine` run them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture
def run_script(tmp_path):
    """Runs a script of this folder in a new process, with the plugin on. One test's processes share vLLM's folder."""

    def run(script, *arguments, **environment):
        here = Path(__file__).parent
        inherited = {name: value for name, value in os.environ.items() if name != "CUPOLA_CACHE_DIR"}
        paths = ":".join(filter(None, [os.environ.get("PYTHONPATH"), str(here), str(here.parent)]))
        settings = {"CUPOLA_VLLM": "1", "VLLM_CACHE_ROOT": str(tmp_path / "vllm"), "PYTHONPATH": paths}
        texts = [each if isinstance(each, str) else json.dumps(each) for each in arguments]
        done = subprocess.run(
            [sys.executable, here / script, *texts],
            env=inherited | settings | environment | OFFLINE,
            capture_output=True,
            text=True,
            check=False,
        )
        log = done.stdout + done.stderr
        assert done.returncode == 0, log
        (report,) = (line for line in done.stdout.splitlines() if line.startswith("{"))
        return json.loads(report) | {"log": log}

    return run

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist


@pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="needs gloo")
def test_training_on_two_ranks(tmp_path):
    """train.py compares each way of training with eager. The ranks compile the same kernels into one folder."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "CUPOLA_CACHE_DIR": str(tmp_path / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    command = [*torchrun, *meeting, Path(__file__).with_name("train.py"), tmp_path]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr

    for rank in 0, 1:
        report = json.loads((tmp_path / f"{rank}.json").read_text())
        assert report["kernels_compiled"] + report["cache_hits"] > 0
        # A forward and a backward program for each graph. DDP's is cut up, and FSDP's blocks share one.
        assert report["programs"].pop("data_parallel") >= 4
        assert report["programs"] == {"fully_sharded": 2, "tensor_parallel": 2, "collectives": 1}

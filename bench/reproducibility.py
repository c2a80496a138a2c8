"""Does training end with the same bits every time?

    python reproducibility.py [--device cpu] [--batch 8] [--tokens 512]

Ten AdamW steps of BERT-base with dropout, in deterministic mode, in each of two processes with empty caches.
It prints a hash of each one's final weights.
"""

from __future__ import annotations

import argparse
import hashlib
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch
from transformers import BertConfig, BertForMaskedLM


def train(options: argparse.Namespace) -> str:
    with tempfile.TemporaryDirectory() as caches:
        os.environ["CUPOLA_CACHE_DIR"] = os.path.join(caches, "cupola")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(caches, "torch")
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        torch.manual_seed(0)
        with torch.device(options.device):
            model = BertForMaskedLM(BertConfig()).train()
            batches = torch.randint(model.config.vocab_size, (10, options.batch, options.tokens))
        run, optimizer = torch.compile(model, backend="cupola"), torch.optim.AdamW(model.parameters(), lr=1e-4)
        for ids in batches:
            optimizer.zero_grad()
            with torch.autocast(options.device, torch.bfloat16, enabled=options.device == "cuda"):
                loss = run(input_ids=ids, labels=ids).loss
            loss.backward()
            optimizer.step()
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().cpu().numpy().tobytes())
    return f"loss {loss.item():.6f}, weights {digest.hexdigest()[:16]}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=512)
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as one, ProcessPoolExecutor(1, spawn) as other:
        runs = [pool.submit(train, options) for pool in (one, other)]
    first, second = (run.result() for run in runs)
    print(first, second, "equal" if first == second else "DIFFERENT", sep="\n")
    return int(first != second)


if __name__ == "__main__":
    sys.exit(main())

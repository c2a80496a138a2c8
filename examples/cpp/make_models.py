"""Writes block.cupola and block.pt, which the C++ programs beside this file load, into the current folder."""

import torch
from torch import nn

import cupola

block = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.LayerNorm(256)).eval()
print("eager on ones:", block(torch.ones(3, 256))[0, 0].item())

program = torch.export.export(block, (torch.randn(8, 256),), dynamic_shapes=[{0: torch.export.Dim("batch")}])
cupola.save(program, "block.cupola")

if hasattr(torch.jit, "script"):  # Newer versions of torch lack it.
    torch.jit.save(cupola.lower_torchscript(torch.jit.script(block)), "block.pt")

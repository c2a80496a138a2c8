import copy
import itertools
import json
import os
import subprocess
import sys
import textwrap

import torch


def compiled(fn, **settings):
    return torch.compile(fn, backend="cupola", **{"fullgraph": True, **settings})


def check(fn, *calls, rtol=None, atol=None, **settings):
    """Compares results, updated inputs and gradients with eager's, for each tuple of arguments."""
    ours = compiled(fn, **settings)
    for args in calls:
        torch.testing.assert_close(outcome(ours, args), outcome(fn, args), rtol=rtol, atol=atol, equal_nan=True)


def outcome(fn, args):
    args = copy.deepcopy(args)
    results = torch.utils._pytree.tree_leaves(fn(*args))
    leaves = [a for a in args if getattr(a, "requires_grad", False)]
    roots = [r for r in results if getattr(r, "requires_grad", False)]
    seeds = [torch.linspace(0.5, 1.5, r.numel()).view(r.shape).to(r) for r in roots]
    gradients = torch.autograd.grad(roots, leaves, seeds) if roots else ()
    return {"results": results, "arguments": args, "gradients": gradients}


def saved_by(fn, *args):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        return fn(*args), saved


def peak_bytes(run, device="cpu"):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        run()
    events = sorted((x for x in profile.kineto_results.events() if x.name() == "[memory]"), key=lambda x: x.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def edit_kernels(monkeypatch, folder, edit):
    """From now on the host compiler is given each kernel after this sed command has changed its text, as one line."""
    script = folder / "compiler"
    script.write_text(
        f"""#!/bin/sh
        for word in "$@"; do case "$word" in *.cpp) sed -i -z '{edit}' "$word";; esac; done
        exec c++ "$@"
        """
    )
    script.chmod(0o700)
    monkeypatch.setenv("CUPOLA_CXX", str(script))


def in_new_process(code, **environment):
    """Runs the code, whose last line of output is JSON, and returns that."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def has_dense_matmuls(device):
    """Whether Cupola has kernels for 16-bit products of stored weights there."""
    return device == "cuda" and torch.cuda.get_device_capability() >= (8, 0)

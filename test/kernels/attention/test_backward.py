"""The backward pass of scaled_dot_product_attention on the CPU, on a GPU, and through the host run of the CUDA text."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import cupola
from conftest import needs_gpu
from host_cuda import has_nvrtc, nvrtc_log
from kernels.attention.cases import MASKS, Sizes, added, assert_gradients_near, attend, exact, filled, placed, training
from python.helpers import compiled

GPU = pytest.param("cuda", marks=needs_gpu)
MANY = Sizes(2, 1, 2, 75, 139, 32)


@pytest.fixture(autouse=True)
def _ours(monkeypatch):
    monkeypatch.setenv("CUPOLA_ATTENTION", "cupola")


def check(name, sizes, where, **settings):
    with placed(where, **settings) as device:
        lengths = torch.tensor([sizes.keys - 9, sizes.keys * 2 // 5][: sizes.batch], device=device)

        def program(q, k, v):
            return attend(q, k, v, MASKS[name](q, k, lengths))

        operands = sizes.operands(device)
        assert_gradients_near(
            compiled(program), lambda q, k, v: exact(q, k, v, MASKS[name](*operands[:2], lengths)), operands
        )


@pytest.mark.parametrize("where", [90, GPU])
@pytest.mark.parametrize("name", ["window", "slopes_filled"])
def test_masks_and_biases(name, where):
    check(name, MANY, where)


@pytest.mark.parametrize(
    ("sizes", "sm"),
    [
        (Sizes(1, 1, 3, 130, 150, 80, torch.float16), 90),
        (Sizes(1, 1, 1, 40, 70, 256), 86),
        (Sizes(1, 2, 2, 33, 71, 40, torch.float32), 80),
        (Sizes(2, 1, 2, 40, 70, 100), 90),
    ],
    ids=["80", "256", "float32", "100"],
)
@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=needs_gpu)])
def test_widths_and_dtypes(sizes, sm, on_gpu):
    # With one multiprocessor, a block of keys takes all the heads of its group.
    check("filled", sizes, "cuda" if on_gpu else sm, multiprocessors=1)


@pytest.mark.parametrize("where", [90, GPU])
def test_a_huge_finite_mask_over_a_whole_row(where):
    with placed(where) as device:
        operands = MANY.operands(device)
        mask = added(operands[0], filled(*operands[:2], torch.tensor([100, 9], device=device)), -3e38)
        assert_gradients_near(compiled(lambda *qkv: attend(*qkv, mask)), lambda *qkv: exact(*qkv, mask), operands)


@pytest.mark.parametrize("where", ["cpu", 90, GPU])
def test_a_learned_bias_beside_padding(where):
    def mask_of(q, k, table):
        distance = torch.arange(q.shape[2], device=q.device)[:, None] - torch.arange(k.shape[2], device=q.device)
        padding = torch.where(torch.arange(k.shape[2], device=q.device) < lengths[:, None, None, None], 0, -torch.inf)
        return F.embedding(distance.clamp(-4, 4) + 4, table).permute(2, 0, 1)[None] + padding.to(table.dtype)

    with placed(where) as device:
        lengths = torch.tensor([139, 60], device=device)
        operands = *MANY.operands(device), torch.randn(9, 2, device=device)
        ours = compiled(lambda q, k, v, table: attend(q, k, v, mask_of(q, k, table)))
        assert_gradients_near(ours, lambda q, k, v, table: exact(q, k, v, mask_of(q, k, table)), operands)


@pytest.mark.parametrize("where", ["cpu", 90, GPU])
def test_both_passes_drop_the_same_weights_in_a_checkpoint(where):
    """With the identity for values, the result shows which weights were kept."""

    def program(q, k, v):
        return checkpoint(
            lambda *qkv: F.scaled_dot_product_attention(*qkv, dropout_p=0.25), q, k, v, use_reentrant=False
        )

    with placed(where) as device:
        q, k, _ = Sizes(2, 2, 1, 90, 64, 64, torch.float16).operands(device)
        v = torch.eye(64).to(q).expand(2, 2, -1, -1).contiguous()
        gradient = torch.randn_like(q)
        ours = compiled(program)
        result, *gradients = training(ours, (q, k, v), gradient)
        kept = result != 0
        assert not torch.equal(training(ours, (q, k, v), gradient)[0] != 0, kept)
    assert abs(kept.float().mean() - 0.75) < 0.01
    for axis in range(4):
        assert abs((kept & kept.roll(1, axis)).float().mean() - 0.75**2) < 0.02
    wanted = training(
        lambda q, k, v: ((q @ k.mT / 8).softmax(-1) * kept / 0.75) @ v, (q.double(), k.double(), v.double()), gradient
    )
    for mine, other in zip((result, *gradients), wanted, strict=True):
        assert (mine - other).norm() < torch.finfo(mine.dtype).eps * other.norm()


@pytest.mark.parametrize("where", [90, GPU])
def test_one_graph_serves_every_length(where):
    def program(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    with placed(where) as device:
        ours = compiled(program, dynamic=True)
        for queries, keys in (67, 35), (6, 70):
            assert_gradients_near(ours, program, Sizes(3, 2, 2, queries, keys, 16).operands(device))


@pytest.mark.parametrize("layer", [attend, lambda *x: checkpoint(attend, *x, use_reentrant=False)])
def test_no_mask_is_saved_for_the_backward_pass(layer):
    def program(q, k, v, lengths):
        mask = filled(q, k, lengths)
        return layer(layer(q, k, v, mask), k, v, mask)

    saved = []
    with placed(90), torch.enable_grad():
        operands = [x.requires_grad_() for x in Sizes(1, 1, 2, 128, 128, 8).operands("cpu")]
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
            compiled(program)(*operands, torch.tensor([128]))
    assert 0 < max(saved) <= operands[0].numel()


def test_kernels_compile_without_spills():
    if not has_nvrtc():
        pytest.skip("this torch brings no NVRTC")
    operands = *(x.requires_grad_() for x in Sizes(1, 1, 1, 256, 256, 128).operands("cpu")), torch.tensor([9])
    with placed(90), torch.enable_grad():
        report = cupola.explain(
            lambda q, k, v, n: attend(q, k, v, filled(q, k, n)), operands, backward=True, target="sm_90"
        )
    logs = [nvrtc_log(kernel.source, 90) for kernel in report.kernels if "backward, in tiles" in kernel.schedule]
    assert len(logs) == 2
    for log in logs:
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
        assert "Performance Loss" not in log


def test_a_mask_of_wide_integers_is_saved_as_its_narrow_result():
    saved, mask = [], torch.randint(2, (1, 1, 128, 128))
    with placed(90), torch.enable_grad():
        operands = [x.requires_grad_() for x in Sizes(1, 1, 2, 128, 128, 8).operands("cpu")]
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes) or x, lambda x: x):
            compiled(lambda q, k, v: attend(q, k, v, mask == 1))(*operands)
    assert max(saved) == mask.numel()

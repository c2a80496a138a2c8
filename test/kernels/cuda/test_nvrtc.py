"""The kernels of every family, as NVRTC sees them. It needs no GPU."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import cupola
from host_cuda import has_nvrtc, nvrtc_log

FAMILIES = {"pointwise", "tiled", "persistent", "looped", "split", "column", "scan"}


def every_family(x, vocabulary, weight, wide, half):
    normed = F.layer_norm(x, x.shape[1:], weight)
    many = [wide * k for k in (2, 3)] + [wide.exp(), wide.sin()]
    return (
        F.dropout(F.gelu(half[:5]), 0.1).clamp(max=3).to(torch.float8_e4m3fn),
        (x[:, :1000].T + 1).contiguous(),
        normed,
        vocabulary.softmax(1),
        sum(part / part.amax(1, keepdim=True) for part in many),
        vocabulary.flatten().float().sum(),
        x.float().var(0),
        half.cumsum(1),
    )


def operands():
    shapes = [(300, 4096), (8, 50257), (4096,)]
    return [torch.randn(shape).bfloat16() for shape in shapes] + [
        torch.randn(2, 16384).double(),
        torch.randn(9, 999).half(),
    ]


@pytest.mark.parametrize("sm", [75, 80, 89, 90, 100, 120])
def test_kernels_compile_without_spills(sm):
    if not has_nvrtc():
        pytest.skip("this torch brings no NVRTC")
    kernels = cupola.explain(every_family, operands(), target=f"sm_{sm}").kernels
    assert {kernel.kind for kernel in kernels} == FAMILIES
    with ThreadPoolExecutor(2) as pool:
        logs = list(pool.map(lambda kernel: nvrtc_log(kernel.source, sm), kernels))
    for kernel, log in zip(kernels, logs, strict=True):
        spills = re.findall(r"(\d+) bytes spill", log)
        assert set(spills) == {"0"}, f"{kernel.name}:\n{log}"


def test_a_norm_in_the_largest_block_does_not_spill_its_weight():
    if not has_nvrtc():
        pytest.skip("this torch brings no NVRTC")
    args = torch.randn(140, 49152).bfloat16(), torch.randn(49152).bfloat16()
    (kernel,) = cupola.explain(lambda x, w: F.rms_norm(x, w.shape, w), args, target="sm_90").kernels
    assert (kernel.kind, kernel.spilled_bytes) == ("persistent", 0)


def rotary_from_a_table(x, w, turns, positions):
    low, high = F.linear(x, w).unflatten(1, (-1, 64)).chunk(2, -1)
    cos, sin = turns[positions].unsqueeze(1).chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def rows_into_a_cache(x, w, turns, positions):
    return x.index_copy(0, positions, F.linear(x, w).relu())


def attention_with_a_table(x, w, turns, positions):
    heads = x.view(1, 4, -1, 64)[:, :, : len(positions)]
    return F.scaled_dot_product_attention(heads, heads, heads, turns[positions[:, None] ^ positions, 0])


@pytest.mark.parametrize(
    ("program", "tokens"), [(rotary_from_a_table, 16), (rows_into_a_cache, 4096), (attention_with_a_table, 128)]
)
def test_a_checked_index_does_not_make_each_wgmma_wait(program, tokens):
    if not has_nvrtc():
        pytest.skip("this torch brings no NVRTC")
    halves = [torch.randn(shape).bfloat16() for shape in [(tokens, 1024), (1024, 1024), (256, 64)]]
    kernels = cupola.explain(program, (*halves, torch.randint(256, (tokens,))), target="sm_90").kernels
    (kernel,) = [kernel for kernel in kernels if "wgmma" in kernel.schedule]
    assert "out of range" in kernel.source
    assert "serialized" not in nvrtc_log(kernel.source, 90)


def test_many_tokens_gather_their_rotary_angles_ahead_of_the_matmul():
    halves = [torch.randn(shape).bfloat16() for shape in [(256, 1024), (1024, 1024), (256, 64)]]
    gather, matmul = cupola.explain(rotary_from_a_table, (*halves, torch.arange(256)), target="sm_90").kernels
    assert (list(gather.writes), matmul.kind) == (["bf16[256, 64]"], "matmul")


def persistent_kernel(columns, dynamic):
    x = torch.randn(6, columns)
    (kernel,) = cupola.explain(lambda x: x.softmax(1), (x,), dynamic=dynamic, target="sm_90").kernels
    assert kernel.kind == "persistent"
    parameters = re.search(rf"{kernel.name}\(([^)]*)\) {{", kernel.source[kernel.source.rindex("KERNEL(") :])[1]
    block = int(re.search(r"reduction block is (\d+) elements", kernel.source)[1])
    return kernel.source, [parameter.strip() for parameter in parameters.split(",")], block


def test_a_persistent_kernels_block_is_a_constant_and_no_parameter():
    _, parameters, block = persistent_kernel(1000, dynamic=False)
    assert block == 1024
    *tensors, overlap = parameters
    assert [("*" in tensor) for tensor in tensors] == [True, True]
    assert "overlap" in overlap

    # With a symbolic length the block is still in the text, which changes only when the block does.
    source, _, block = persistent_kernel(1000, dynamic=True)
    assert block == 1024
    assert not re.search(r"\bfor \(", source[source.rindex("KERNEL(") :])
    assert persistent_kernel(904, dynamic=True)[0] == source
    assert persistent_kernel(2024, dynamic=True)[2] == 2048

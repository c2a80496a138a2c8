"""Cupola's vLLM compiler under the serving loop, with eager's greedy tokens as the reference."""

import pytest
import torch
import torch.nn.functional as F

import cupola
from conftest import needs_gpu
from cupola import _C, Report
from cupola._compile import backend
from cupola._inspect.explain import steps_of
from vllm_style.decoder import normalize, rotate
from vllm_style.invariance import batch_invariant_matmul
from vllm_style.piecewise import Range, TracedModel
from vllm_style.serving import (
    DISTINCT_PIECES,
    EVERY_COUNT,
    MOST_TOKENS,
    assert_as_eager,
    decoder,
    engine,
    manager,
    request,
    traffic,
)


def report_on(program, target):
    return Report(steps=list(steps_of(program, _C.explain(program.saved, target), "forward").values()))


@pytest.fixture(params=["default", "deterministic"])
def mode(request):
    torch.use_deterministic_algorithms(request.param == "deterministic", warn_only=True)
    yield request.param
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def programs(monkeypatch):
    """Collects the pieces that are compiled, with none coming from an earlier test's cache."""
    found, translate = [], backend.translate

    def record(*args, **kwargs):
        found.append(translate(*args, **kwargs))
        return found[-1]

    monkeypatch.setattr(backend, "translate", record)
    with torch._inductor.utils.fresh_cache():
        yield found


def test_the_reference_is_plain_causal_attention(device):
    model, asked = decoder(device), traffic()
    for each, completion in zip(asked, engine(model).generate(asked), strict=True):
        text = torch.tensor([*each.prompt, *completion.tokens[:-1]], device=device)
        x, turns = model.embedding[text], model.turns[: len(text)]
        for layer in model.layers:
            parts = F.linear(normalize(x, layer.attention_norm.weight), layer.qkv).split(layer.widths, -1)
            q, k, v = (part.unflatten(1, (-1, layer.head)) for part in parts)
            heads = (t.transpose(0, 1)[None] for t in (rotate(q, turns), rotate(k, turns), v))
            attended = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)[0]
            x = x + F.linear(attended.transpose(0, 1).flatten(1), layer.out)
            gate, up = F.linear(normalize(x, layer.mlp_norm.weight), layer.gate_up).chunk(2, -1)
            x = x + F.linear(F.silu(gate) * up, layer.down)
        logits = F.linear(normalize(x, model.norm.weight), model.unembedding)[len(each.prompt) - 1 :]
        torch.testing.assert_close(completion.logits, logits, rtol=1e-4, atol=1e-4)
        assert completion.tokens == logits.argmax(-1).tolist()


def test_one_compile_serves_every_layer_and_token_count(device, mode, trace):
    model, traced = trace(device)
    compiling, before = manager(), cupola.stats()
    server = engine(model, traced, compiling.compile(traced, [Range(1, 8), Range(9, MOST_TOKENS)]))
    assert_as_eager(server.generate(traffic()), model)

    after = cupola.stats()
    assert {1, 2, 7, MOST_TOKENS} <= set(server.token_counts)
    assert traced.traces == 1
    assert len(traced.graphs) == len(model.layers) + 1 > DISTINCT_PIECES
    assert compiling.compiled == DISTINCT_PIECES
    assert after["specializations"] - before["specializations"] == DISTINCT_PIECES * len(set(server.token_counts))
    assert after["programs_built"] - before["programs_built"] == DISTINCT_PIECES
    if mode == "deterministic":
        assert after["reduction_timings"] == before["reduction_timings"]


def test_concrete_sizes_beside_a_range(device, mode, trace):
    model, traced = trace(device)
    compiling = manager()
    codes = [graph.code for graph in traced.graphs.values()]
    pieces = compiling.compile(traced, [Range(1, 1), *EVERY_COUNT])
    assert_as_eager(engine(model, traced, pieces).generate(traffic()), model)

    assert compiling.compiled == 2 * DISTINCT_PIECES
    assert [graph.code for graph in traced.graphs.values()] == codes
    wrong_size = {name: piece.forms[Range(1, 1)] for name, piece in pieces.items()}
    with pytest.raises(RuntimeError, match="was traced as"):
        engine(model, traced, wrong_size).generate([request(3, 1)])


def test_a_piece_returns_a_bare_tensor_where_its_graph_does(trace):
    model, traced = trace("cpu")
    returned = []

    def noting(piece):
        return lambda *inputs: returned.append(piece(*inputs)) or returned[-1]

    pieces = {name: noting(piece) for name, piece in manager().compile(traced, EVERY_COUNT).items()}
    engine(model, traced, pieces).generate([request(3, 1)])
    assert [isinstance(result, torch.Tensor) for result in returned] == [False] * len(model.layers) + [True]


@pytest.mark.parametrize("functionalized_v2", [False, True], ids=["v1", "v2"])
def test_ops_that_work_in_place_get_no_clones(functionalized_v2, device, mode, programs, trace, monkeypatch):
    monkeypatch.setenv("CUPOLA_MATMUL", "library")
    model, traced = trace(device, custom_ops=True)
    pieces = manager(functionalized_v2=functionalized_v2).compile(traced, EVERY_COUNT)
    assert_as_eager(engine(model, traced, pieces).generate(traffic()), model)

    between_attentions = report_on(programs[1], "")
    norm, product = "vllm_style::add_and_normalize_", "aten::mm"
    assert between_attentions.library_calls == [product, norm, product, product, norm, product, "vllm_style::rotate_"]
    activation, turns = between_attentions.kernels
    assert "aten::silu" in activation.operators
    assert "aten::index_select" in turns.operators


def test_a_layer_needs_no_library_call(programs, trace):
    manager().compile(trace("cpu", torch.bfloat16)[1], EVERY_COUNT)
    between = report_on(programs[1], "sm_90")
    assert between.library_calls == []
    assert [kernel.kind for kernel in between.kernels].count("matmul") == 4
    assert len(between.kernels) < 8


def test_a_layer_is_four_products_and_four_kernels(programs, trace, monkeypatch):
    monkeypatch.setenv("CUPOLA_MATMUL", "library")
    manager().compile(trace("cpu", torch.bfloat16)[1], EVERY_COUNT)
    first, between, last = (report_on(program, "sm_90") for program in programs)
    assert between.library_calls == ["aten::mm"] * 4
    assert [len(piece.kernels) for piece in (first, between, last)] == [2, 4, 3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_a_request_keeps_its_bits_in_any_batch(dtype, device, programs, trace):
    model, traced = trace(device, dtype)
    probe = request(11, 6, arrival=2)
    pieces = manager(batch_invariant=True).compile(traced, [Range(1, 1), *EVERY_COUNT])
    assert {tuple(report_on(program, "sm_90").library_calls) for program in programs} == {()}
    with batch_invariant_matmul(torch.device(device)) as products:
        server = engine(model, traced, pieces)
        (alone,) = server.generate([probe])
        assert len(products) == probe.new_tokens, "only the head, which is outside the pieces, is the library's"
        for others in (traffic(), [request(20, 9, arrival=2)], [request(n, 12) for n in (1, 2, 3)]):
            assert torch.equal(server.generate([*others, probe])[-1].logits, alone.logits)


@needs_gpu
@pytest.mark.parametrize("custom_ops", [False, True], ids=["fused", "custom_ops"])
def test_cuda_graphs_of_several_sizes_share_a_pool(custom_ops, mode, trace):
    model, traced = trace("cuda", custom_ops=custom_ops)
    server = engine(model, traced, manager().compile(traced, EVERY_COUNT), captured=[1, 2, 4, 8, MOST_TOKENS])
    before = cupola.stats()
    for _ in range(2):
        assert_as_eager(server.generate(traffic()), model)
    assert cupola.stats() == before


@needs_gpu
def test_a_triton_kernel_inside_a_piece(tmp_path, monkeypatch):
    """In batch-invariant mode, vLLM's linear layers launch one where Dynamo sees it."""
    from vllm_style.gpu_kernels import multiply

    model = decoder("cuda")
    with monkeypatch.context() as patch:
        patch.setattr("vllm_style.decoder.linear", lambda x, weight: multiply(x, weight.t()))
        traced = TracedModel(model, MOST_TOKENS)
    pieces = manager(tmp_path, batch_invariant=True).compile(traced, EVERY_COUNT)
    assert_as_eager(engine(model, traced, pieces, captured=[2, 8]).generate(traffic()), model)
    assert not list(tmp_path.glob("piece_*"))

"""flex_attention on a GPU, and through the host run of the CUDA text."""

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

import cupola
from conftest import needs_gpu
from kernels.attention.cases import Sizes, assert_gradients_near, assert_near, exact, placed, places
from python.helpers import compiled

GPU = pytest.param("cuda", marks=needs_gpu)
MANY = Sizes(2, 1, 2, 100, 150, 32)

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


def check(program, operands, **settings):
    """Against the eager operator in float64."""
    ours = compiled(program, **settings)(*operands)
    wanted = program(*(x.double() for x in operands))
    report = cupola.explain(program, operands)
    assert report.library_calls == []
    assert "attention" in [kernel.kind for kernel in report.kernels]
    return ours, wanted


@pytest.mark.parametrize("where", [90, GPU])
@pytest.mark.parametrize("block", [32, 128])
def test_documents_with_a_capped_and_biased_score(block, where):
    with placed(where) as device:
        document = (torch.arange(150, device=device) // 45).expand(2, -1) * torch.tensor([[1], [0]], device=device)
        table = torch.randn(2, 9, device=device)

        def keep(b, h, i, j):
            return (i >= j) & (document[b, i] == document[b, j])

        def score(s, b, h, i, j):
            return 3 * torch.tanh(s / 3) + table[h][(i - j).clamp(0, 8)]

        mask = create_block_mask(keep, 2, None, 100, 150, device, BLOCK_SIZE=block)
        assert_near(*check(lambda *qkv: flex_attention(*qkv, score, mask, enable_gqa=True), MANY.operands(device)))


@pytest.mark.parametrize("where", [90, GPU])
@pytest.mark.parametrize("queries", [3, 100])
def test_statistics_hidden_rows_and_a_value_width_of_its_own(queries, where):
    with placed(where) as device:
        mask = create_block_mask(lambda b, h, i, j: (i + h > 1) & (j % 7 > h), None, 2, queries, 650, device)
        q, k, _ = Sizes(1, 1, 2, queries, 650, 64).operands(device)
        v = Sizes(1, 1, 2, queries, 650, 48).operands(device)[2]
        wishes = AuxRequest(lse=True, max_scores=device == "cuda")
        ours, wanted = check(lambda *qkv: flex_attention(*qkv, None, mask, None, True, return_aux=wishes), (q, k, v))
    assert_near(ours[0], wanted[0])
    torch.testing.assert_close(ours[1], wanted[1], rtol=1e-5, atol=1e-5, check_dtype=False)


@pytest.mark.parametrize("where", [90, GPU])
def test_one_graph_serves_every_length(where):
    def program(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s - (i - j).abs() / k.shape[2], enable_gqa=True)

    with placed(where) as device:
        ours = compiled(program, dynamic=True)
        for keys in 70, 91:
            operands = Sizes(2, 1, 2, 5, keys, 32).operands(device)
            assert_near(ours(*operands), program(*(x.double() for x in operands)))
        assert_near(*check(program, operands))


@pytest.mark.parametrize("where", [90, GPU])
def test_blocks_that_are_not_listed_are_hidden(where):
    with placed(where) as device:
        counts, columns = torch.tensor([[[1, 2]]]), torch.tensor([[[[2, 0, 0], [0, 2, 1]]]])
        lists = (x.to(device, torch.int32) for x in (counts, columns))
        mask = BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=64, seq_lengths=(100, 150))
        q, k, v = MANY.operands(device)
        ours = compiled(flex_attention)(q, k, v, block_mask=mask, enable_gqa=True)
        listed = (places(k) >= 128) | ((places(q)[:, None] >= 64) & (places(k) < 64))
        assert_near(ours, exact(q, k, v, listed))


def test_eager_runs_what_no_kernel_takes():
    def program(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + (i > j), enable_gqa=True)

    operands = Sizes(2, 1, 2, 10, 15, 20, torch.float64).operands("cpu")
    assert torch.equal(compiled(program)(*operands), program(*operands))


@pytest.fixture
def _trains_anywhere(monkeypatch):
    """Torch refuses gradients on the CPU, where the host run has its tensors."""
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)


def check_gradients(program, wanted, operands, **options):
    assert_gradients_near(compiled(program, options=options), wanted, operands)
    with torch.enable_grad():
        report = cupola.explain(program, [x.requires_grad_() for x in operands], backward=True, options=options)
    assert report.library_calls == []


@pytest.mark.usefixtures("_trains_anywhere")
@pytest.mark.parametrize("where", ["cpu", 90, GPU])
@pytest.mark.parametrize("ordered", [False, True])
def test_gradients_reach_what_the_score_captures(ordered, where):
    def score(s, h, i, j, table, slopes, heat):
        learned = table[h, (i - j).clamp(-4, 4)] + slopes[h] * (j % 2 - 0.5) + table[0, j % 9] + table[1, i * j % 9]
        return 3 * torch.tanh(s * heat / 3) + learned

    def keep(b, h, i, j):
        return (i > j) & (i // 70 == j // 70)

    def program(q, k, v, *captured):
        return flex_attention(q, k, v, lambda s, b, *at: score(s, *at, *captured), mask, enable_gqa=True)

    def wanted(q, k, v, *captured):
        """The eager operator fails for a captured tensor with no axes."""
        at = torch.arange(2, device=q.device)[:, None, None], places(q)[:, None], places(k)
        scores = score(q @ k.mT / 32**0.5, *at, *captured).masked_fill(~keep(0, *at), -torch.inf)
        return exact(0 * q, k, v, scores)

    with placed(where) as device:
        mask = create_block_mask(keep, None, None, 100, 150, device, BLOCK_SIZE=32)
        captured = torch.randn(2, 9, device=device), torch.rand(2, device=device), torch.tensor(1.5, device=device)
        check_gradients(program, wanted, (*MANY.operands(device), *captured), deterministic=ordered)


@pytest.mark.usefixtures("_trains_anywhere")
@pytest.mark.parametrize("where", [80, GPU])
def test_gradients_of_the_log_sum_exp_and_of_keys_that_batches_share(where):
    def program(q, k, v):
        result, extras = flex_attention(q, k, v, None, mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return result + extras.lse[..., None].to(result.dtype)

    with placed(where) as device:
        q, k, v = Sizes(2, 1, 2, 20, 70, 16, torch.float32).operands(device)
        mask = create_block_mask(lambda b, h, i, j: j % 3 > b, 2, None, 20, 70, device)
        check_gradients(program, program, (q, k[:1], v[:1]))


@pytest.mark.usefixtures("_trains_anywhere")
@pytest.mark.parametrize("where", ["cpu", 90, GPU])
@pytest.mark.parametrize("queries", [1, 20])
def test_a_table_that_the_score_itself_looks_up(queries, where):
    def program(q, k, v, table):
        return flex_attention(q, k, v, lambda s, *_: s + table[(s > 0).long()])

    def wanted(q, k, v, table):
        return exact(q, k, v, table[(q @ k.mT > 0).long()])

    with placed(where) as device:
        operands = *Sizes(2, 2, 1, queries, 70, 16, torch.float32).operands(device), torch.randn(2, device=device)
        assert_gradients_near(compiled(program), wanted, operands, fp32_error=1e-5)


@pytest.mark.usefixtures("_trains_anywhere")
@pytest.mark.parametrize("where", [90, GPU])
@pytest.mark.parametrize("queries", [3, 80])
def test_widths_that_are_no_multiples_of_8(queries, where):
    def program(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + (i > j), enable_gqa=True)

    with placed(where) as device:
        q, k, v = Sizes(2, 1, 2, queries, 70, 36).operands(device)
        check_gradients(program, program, (q, k, v[..., :21].contiguous()))


def test_look_ups_by_position_need_no_check():
    document, table = torch.arange(150) // 45, torch.randn(2, 250)
    mask = create_block_mask(lambda b, h, i, j: document[i] == document[j], None, None, 100, 150, "cpu")

    def program(*qkv):
        return flex_attention(*qkv, lambda s, b, h, i, j: s + table[h, i - j + 149], mask, enable_gqa=True)

    with placed(90):
        assert_near(*check(program, MANY.operands("cpu")))
        assert not any("fault" in each.source.lower() for each in cupola.explain(program, MANY.operands("cpu")).kernels)


@pytest.mark.parametrize(("length", "shift"), [(248, 149), (250, -102)])
def test_a_look_up_that_passes_an_end_by_one_is_an_error(length, shift):
    table = torch.randn(length)

    def program(*qkv):
        return flex_attention(*qkv, lambda s, b, h, i, j: s + table[i - j + shift], enable_gqa=True)

    with placed(90), pytest.raises((IndexError, RuntimeError), match="out of range"):
        compiled(program)(*MANY.operands("cpu"))

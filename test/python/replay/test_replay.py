"""mode="reduce-overhead". Without a GPU, a stand-in for CUDA graphs keeps their fixed addresses."""

import threading
import types

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from conftest import needs_gpu
from cupola import _compiled
from cupola._compile.trace import translate
from cupola._options import parse_options
from cupola._replay import capture, replay
from cupola._replay.seeds import Seeds
from cupola._torch_compat import dispatching_to
from python.helpers import compiled


def at_same_address(value):
    """Like a graph, this does not keep the memory alive."""
    if not isinstance(value, torch.Tensor):
        return value
    storage = value.untyped_storage()
    unowned = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), value.device, storage.nbytes())
    return value.new_empty(0).set_(unowned, value.storage_offset(), value.shape, value.stride())


def imitate_capture(run, inputs, _stream, _shares_with):
    results = run(list(inputs))
    operands, destinations = [at_same_address(x) for x in inputs], [at_same_address(x) for x in results]

    def replay():
        for destination, fresh in zip(destinations, run(list(operands)), strict=True):
            if isinstance(fresh, torch.Tensor) and fresh.data_ptr() != destination.data_ptr():
                destination.untyped_storage().copy_(fresh.untyped_storage())

    return types.SimpleNamespace(replay=replay), results


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(capture, "capture", imitate_capture)
        monkeypatch.setattr(capture, "current_stream", lambda _device: (0, 0))
        monkeypatch.setattr(
            _compiled,
            "replaying",
            lambda program, boundary: replay.Replayer(program, boundary, 0),
        )
    return request.param


@pytest.fixture
def replays(monkeypatch):
    """The recording that served each replayed call."""
    served, original = [], replay.Recording.replay
    monkeypatch.setattr(replay.Recording, "replay", lambda self, inputs: served.append(self) or original(self, inputs))
    return served


@pytest.fixture
def log(monkeypatch):
    messages = []
    for level in ("info", "warning"):
        monkeypatch.setattr(replay.logger, level, lambda text, *values: messages.append(text % values))
    return messages


def replayed(fn, **settings):
    return compiled(fn, mode="reduce-overhead", **settings)


def network(device):
    layers = torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.LayerNorm(32), torch.nn.Linear(32, 4)
    return torch.nn.Sequential(*layers).to(device)


@torch.no_grad()
def test_results_outlive_later_calls(device, replays):
    model = network(device)
    run, batches = replayed(model), [torch.randn(8, 16, device=device) for _ in range(12)]
    results = [run(batch) for batch in batches]
    torch.testing.assert_close(results, [model(batch) for batch in batches])
    assert len(replays) == 11
    assert [len(recording.moving) for recording in set(replays)] == [1]


@pytest.mark.parametrize("program", [lambda x: x[:8, None] * x[:600_000], lambda x: x.sum()], ids=["out", "in"])
def test_a_graph_is_not_replayed_if_its_copies_would_cost_more_than_that_saves(program, device, replays, log):
    run, batches = replayed(program), [torch.ones(8_000_000, device=device) * k for k in range(3)]
    torch.testing.assert_close([run(x) for x in batches], [program(x) for x in batches])
    assert replays == []
    assert sum("a replay would copy" in message for message in log) == 1


def test_results_keep_their_strides_and_share_what_eagers_share(device, replays):
    def program(x):
        y = (x + 1).T
        return y, y[1:], x[2:], x.sum(), 3

    run = replayed(program)
    for x in torch.randn(4, 5, 6, device=device):
        ours, eager = run(x), program(x)
        torch.testing.assert_close(ours, eager, check_stride=True)
        assert ours[1].data_ptr() == ours[0][1:].data_ptr()
        assert ours[2].data_ptr() == x[2:].data_ptr()
    assert len(replays) == 3


@pytest.mark.parametrize("accumulate", [False, True])
def test_training_follows_eager(device, replays, accumulate):
    def train(wrap):
        torch.manual_seed(0)
        model, losses = network(device), []
        run, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.1)
        for step, batch in enumerate(torch.randn(12, 8, 16, device=device)):
            losses.append(run(batch).square().mean())
            losses[-1].backward()
            if not accumulate or step % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        return losses, list(model.parameters())

    torch.testing.assert_close(train(replayed), train(lambda model: model), rtol=1e-4, atol=1e-5)
    assert len(replays) >= 20
    assert len(set(replays)) <= 5


def test_saved_tensors_and_gradients_are_not_overwritten_while_they_are_held(device, replays):
    model = network(device)
    batches = torch.randn(2 * replay.MOST_TWINS + 2, 8, 16, device=device)

    def gradients(run):
        losses = [run(batch).square().sum() for batch in batches]
        return [torch.autograd.grad(loss, list(model.parameters())) for loss in losses]

    run = replayed(model)
    torch.testing.assert_close([gradients(run), gradients(run)], [gradients(model)] * 2, rtol=1e-4, atol=1e-4)
    assert replays


def test_a_result_that_views_a_saved_tensor_does_not_free_its_recording(device, replays):
    weight, batches = torch.nn.Parameter(torch.randn(8, 8, device=device)), torch.randn(4, 4, 8, device=device)

    def program(x):
        return F.linear(x, weight).tanh().flatten()

    def gradients(run):
        return [torch.autograd.grad(loss, weight) for loss in [run(batch).sum() for batch in batches]]

    torch.testing.assert_close(gradients(replayed(program)), gradients(program))
    assert replays


def test_parameters_with_the_same_gradient_do_not_share_it(device, replays):
    a, b = (torch.nn.Parameter(torch.randn(8, 8, device=device)) for _ in range(2))
    run = replayed(lambda x: (x @ (a + b)).tanh().sum())
    for batch in torch.randn(4, 4, 8, device=device):
        a.grad = b.grad = None
        run(batch).backward()
        assert a.grad.data_ptr() != b.grad.data_ptr()
    assert replays


def test_an_expanded_input_that_moves_is_copied_in(device, replays):
    run, x = replayed(lambda x, mask: x * mask), torch.randn(4, 8, device=device)
    for mask in torch.randn(6, 1, 8, device=device):
        torch.testing.assert_close(run(x, mask.expand(4, 8)), x * mask)
    assert len(set(replays)) == 1


def test_as_strided_reads_the_memory_around_an_input(device, replays):
    run = replayed(lambda x: x.as_strided((4,), (1,)) * 2)
    for row in torch.randn(4, 8, device=device):
        torch.testing.assert_close(run(row[::2]), row[:4] * 2)
    assert replays


def test_a_conjugate_result_stays_one(device):
    run = replayed(lambda x: torch.fft.fft(x).conj())
    for x in torch.randn(3, 8, device=device):
        torch.testing.assert_close(run(x), torch.fft.fft(x).conj())


def test_slices_at_symbolic_offsets_share_a_recording(device, replays):
    run = replayed(lambda x: x.softmax(1), dynamic=True)
    for batch in torch.randn(80, 7, device=device).split(4)[1:]:
        torch.testing.assert_close(run(batch), batch.softmax(1))
    assert (len(replays), len(set(replays))) == (18, 1)


@torch.no_grad()
def test_a_result_may_view_one_of_several_weights_in_a_flat_buffer(device, replays):
    a, b = map(torch.nn.Parameter, torch.randn(2, 4, 4, device=device))
    run = replayed(lambda x: (x @ a @ b, b.T))
    for x in torch.randn(3, 2, 4, device=device):
        torch.testing.assert_close(run(x), (x @ a @ b, b.T))
    assert len(replays) == 2


def test_an_input_that_is_updated_as_another_dtype_is_not_copied(device):
    @torch.library.custom_op(f"cupola_test::set_bits_{device}", mutates_args=["words"])
    def set_bits(words: torch.Tensor) -> None:
        words.fill_(0x3F800000)

    def program(x, y):
        set_bits(x.view(torch.int32))
        return y * 2

    run, updated = replayed(program), [torch.zeros(4, device=device) for _ in range(3)]
    for x in updated:
        run(x, torch.ones(4, device=device))
    assert torch.stack(updated).eq(1).all()


@needs_gpu
def test_cuda_training_on_ever_new_updated_inputs_makes_few_recordings(replays):
    weight = torch.nn.Parameter(torch.randn(8, 8, device="cuda"))
    run = replayed(lambda x, count: (x @ weight).tanh().sum() * count.add_(1).sum())
    counts = [torch.zeros(2, device="cuda") for _ in range(20)]
    for count in counts:
        run(torch.randn(4, 8, device="cuda"), count).backward()
    assert torch.stack(counts).eq(1).all()
    assert 0 < len(set(replays)) <= 3 * replay.MOST_TWINS


@torch.no_grad()
def test_one_block_serves_many_layers_without_copying_their_weights(device, replays):
    layers = [torch.nn.Parameter(torch.randn(16, 16, device=device)) for _ in range(3)]
    run, x = replayed(lambda x, w: (x @ w).tanh()), torch.randn(8, 16, device=device)
    for weight in layers * 3:
        torch.testing.assert_close(run(x, weight), (x @ weight).tanh())
    assert [recording.moving for recording in set(replays)] == [[]] * 3


def test_the_number_of_shapes_is_bounded(device, replays):
    run = replayed(lambda x: x.softmax(1) * x.shape[0], dynamic=True)
    for rows in range(10, 10 + 2 * replay.MOST_LAYOUTS):
        x = torch.randn(rows, 7, device=device)
        for _ in range(2):
            torch.testing.assert_close(run(x), x.softmax(1) * rows)
    assert len(replays) == replay.MOST_LAYOUTS


@needs_gpu
def test_cuda_inputs_are_updated_in_place(replays):
    def program(cache, position, value):
        cache[position] = value
        return cache.sum()

    run, caches = replayed(program), [torch.zeros(8, device="cuda") for _ in range(2)]
    for step in range(8):
        total = run(caches[step % 2], torch.tensor([step], device="cuda"), torch.ones(1, device="cuda"))
        assert total.item() == step // 2 + 1
    assert torch.stack(caches).tolist() == [[1, 0] * 4, [0, 1] * 4]
    assert len(replays) == 7


@needs_gpu
def test_cuda_replays_draw_what_plain_calls_draw(replays):
    def draws(run):
        torch.manual_seed(3)
        return [run(torch.ones(999, device="cuda")) for _ in range(4)]

    def dropout(x):
        return F.dropout(x, 0.5)

    with torch.inference_mode():
        ours = draws(replayed(dropout))
    torch.testing.assert_close(ours, draws(compiled(dropout)), rtol=0, atol=0)
    assert len(replays) == 3


def test_a_seed_can_be_drawn_ahead_of_the_call():
    x, seeds = torch.ones(999), Seeds(torch.device("cpu"))
    module = make_fx(lambda x: (torch.native_dropout(x, 0.5, True)[0],), tracing_mode="fake")(x)
    run, state = translate(module, parse_options({})), torch.get_rng_state()
    with dispatching_to(seeds):
        run([x])
    assert torch.equal(torch.get_rng_state(), state)
    seeds.draw()
    ((seed, _, _),) = seeds._seeds
    torch.set_rng_state(state)
    assert seed == torch.randint(0, 2**63 - 1, (1,))


@needs_gpu
def test_cuda_other_threads_draw_during_a_recording(replays):
    draws = []

    @torch.library.custom_op("cupola_test::lets_others_draw", mutates_args=())
    def lets_others_draw(x: torch.Tensor) -> torch.Tensor:
        thread = threading.Thread(target=lambda: draws.append(torch.rand(8, device="cuda")))
        thread.start()
        thread.join()
        return x.clone()

    lets_others_draw.register_fake(torch.empty_like)
    run, x = replayed(lambda x: F.dropout(lets_others_draw(x), 0.5)), torch.ones(999, device="cuda")
    results = [run(x) for _ in range(3)]
    draws.append(torch.rand(8, device="cuda"))
    assert (len(replays), len(draws)) == (2, 3)
    assert len(torch.stack(draws).unique(dim=0)) == len(torch.stack(results).unique(dim=0)) == 3


@needs_gpu
def test_cuda_graphs_hold_the_library_s_draws_too(replays):
    run, x = replayed(lambda x: torch.poisson(F.dropout(x, 0.5))), torch.ones(999, device="cuda")
    assert len(torch.stack([run(x) for _ in range(4)]).unique(dim=0)) == 4
    assert len(replays) == 3


def test_a_replay_notices_a_weight_that_was_stepped_before_backward(device, replays):
    weight = torch.nn.Parameter(torch.randn(8, 8, device=device))
    run, x = replayed(lambda x: F.linear(x, weight).sum()), torch.randn(4, 8, device=device, requires_grad=True)
    losses = [run(x) for _ in range(2)]
    with torch.no_grad():
        weight.neg_()
    with pytest.raises(RuntimeError, match="inplace"):
        losses[1].backward()
    assert replays


def test_batched_gradients_are_not_replayed(device, replays):
    x = torch.randn(5, device=device, requires_grad=True)
    y = replayed(lambda x: x.sin())(x)
    for _ in range(3):
        (jacobian,) = torch.autograd.grad(y, x, torch.eye(5, device=device), retain_graph=True, is_grads_batched=True)
        torch.testing.assert_close(jacobian, x.cos().diag())
    assert not replays


@needs_gpu
def test_cuda_graphs_are_given_up_for_an_operator_that_waits(replays, log):
    @torch.library.custom_op("cupola_test::waits", mutates_args=())
    def waits(x: torch.Tensor) -> torch.Tensor:
        return x * x.max().item()

    waits.register_fake(torch.empty_like)
    run = replayed(lambda x: waits(x + 1))
    for _ in range(3):
        x = torch.randn(9, device="cuda")
        torch.testing.assert_close(run(x), waits(x + 1))
    assert not replays
    assert "".join(log).count("recording it failed") == 1
    torch.cuda.empty_cache()
    run = replayed(lambda x: x + torch.rand_like(x))
    assert run(x).ne(run(x)).all()
    assert replays


@pytest.mark.parametrize(
    ("program", "device", "reason"),
    [
        (lambda x: x + 1, "cpu", "no tensors on a GPU"),
        pytest.param(lambda x: x.view(3, 3).T, "cuda", "launches nothing", marks=needs_gpu),
        pytest.param(lambda x: x.cpu() + 1, "cuda", "several devices", marks=needs_gpu),
        pytest.param(lambda x: x.nonzero() + 1, "cuda", "depends on a tensor's contents", marks=needs_gpu),
    ],
)
def test_the_log_says_why_a_graph_is_not_replayed(program, device, reason, replays, log):
    run = replayed(program)
    for x in torch.randn(3, 9, device=device).relu():
        torch.testing.assert_close(run(x), program(x))
    assert reason in "".join(log)
    assert not replays

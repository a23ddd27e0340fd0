"""`mode="reduce-overhead"`. Without a GPU, a stand-in replays a run at the addresses that it was captured with."""

import contextlib
import copy
import threading
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fxfuser
from fxfuser.core.warnings import warn_once
from fxfuser.frontend import replay_planning
from fxfuser.inspection.report import Report
from fxfuser.runtime.cudagraphs import recording, replay

from replay_support import StandIn
from support import aliasing, layout, logging_backend, observe
from update_support import add_into

pytestmark = pytest.mark.filterwarnings("error::fxfuser.ModeWarning")
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture
def log(device, monkeypatch):
    """The recordings that replayed and the graphs that ran. Our kernels must be among them."""
    if device == "cpu":
        monkeypatch.setattr(replay, "recorder_on", lambda device: StandIn())
        monkeypatch.setattr(replay_planning, "can_record_on", lambda device: True)
    log, real = types.SimpleNamespace(replays=[], ran=[]), recording.Recording.replay
    monkeypatch.setattr(
        recording.Recording, "replay", lambda self, arguments: log.replays.append(id(self)) or real(self, arguments)
    )
    log.compile = lambda fn, **options: torch.compile(
        fn, backend=logging_backend(log.ran, mode="reduce-overhead"), **{"fullgraph": True, "dynamic": False, **options}
    )
    warn_once.cache_clear()
    yield log
    launchers = [each for graph in log.ran for each in graph.executable.launchers.values()]
    assert launchers and not any(each.failure for each in launchers)


@contextlib.contextmanager
def one_warning(text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fxfuser.ModeWarning)
        yield
    (warning,) = [w for w in caught if w.category is fxfuser.ModeWarning]
    assert text in str(warning.message)


def layer(x, w):
    return F.layer_norm(x @ w, w.shape[1:]).relu()


def perceptron(device):
    layers = [torch.nn.Linear(8, 16), torch.nn.LayerNorm(16), torch.nn.GELU(), torch.nn.Linear(16, 4), torch.nn.Tanh()]
    return torch.nn.Sequential(*layers).to(device)


def test_results_outlive_later_calls_and_arguments_may_move(device, log):
    compiled, w = log.compile(layer), torch.randn(8, 8, device=device)
    first, *others = torch.randn(5, 4, 8, device=device)
    inputs = [first, first, first, *others, first]
    torch.testing.assert_close([compiled(x, w) for x in inputs], [layer(x, w) for x in inputs], **TOLERANCE)
    torch.testing.assert_close(compiled(first, w.neg_()), layer(first, w), **TOLERANCE)
    assert len(log.replays) == len(inputs)
    torch.testing.assert_close(compiled(compiled(first, w), -w), layer(layer(first, w), -w), **TOLERANCE)


def test_regions_and_scans_are_replayed(device, log):
    block = torch.compiler.nested_compile_region(lambda x, w: F.dropout(layer(x, w) + 1, 0.5))

    def fn(x, w):
        return torch._higher_order_ops.map(lambda row: row.softmax(0), x), block(block(x, w), w)

    compiled, w = log.compile(fn), torch.randn(8, 8, device=device, requires_grad=True)
    inputs = [torch.randn(4, 8, device=device) for _ in range(5)]
    with torch.no_grad():
        results = [compiled(inputs[0], w) for _ in inputs]
    torch.testing.assert_close(results[-1][0], inputs[0].softmax(1))
    assert len(log.replays) >= 3 and not torch.equal(results[-1][1], results[-2][1])

    exact = torch.compiler.nested_compile_region(lambda x, w: layer(x, w))
    compiled, count = log.compile(lambda x, w: exact(exact(x, w), w)), len(log.replays)
    for x in inputs:
        ours, eagers = compiled(x.requires_grad_(), w), layer(layer(x, w), w)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, w)) for y in (ours, eagers)), **TOLERANCE)
    assert len(log.replays) >= count + 6


@pytest.mark.parametrize("shape", [lambda x: x[1:33].view(4, 8), lambda x: x.view(4, 16)[:, ::2], lambda x: x[:8]])
def test_arguments_that_are_misaligned_gapped_or_expanded(device, log, shape):
    def fn(x, y, w):
        return layer(x.sin() + y, w)

    compiled, w = log.compile(fn), torch.randn(8, 8, device=device)
    for pair in torch.randn(4, 2, 64, device=device):
        x, y = (shape(row).expand(4, 8) for row in pair)
        torch.testing.assert_close(compiled(x, y, w), fn(x, y, w), **TOLERANCE)
    assert len(log.replays) == 3


def test_results_keep_their_layouts_and_aliases(device, log):
    def fn(x, w):
        y = layer(x, w)
        return x[1:].t(), y, y[2:].t(), (y @ w)[:, :3], y.sum(), y.amax(), y > 0, y.argmax(1), y[:0] + 1, y.t() * 2

    compiled, w, inputs = log.compile(fn), torch.randn(8, 8, device=device), torch.randn(4, 5, 8, device=device)
    for x, actual in [(x, compiled(x, w)) for x in inputs]:
        expected = fn(x, w)
        torch.testing.assert_close(actual, expected, **TOLERANCE)
        assert [*map(layout, actual)] == [*map(layout, expected)] and aliasing([x, *actual]) == aliasing([x, *expected])
    assert len(log.replays) == 3


def test_an_update_happens_once_for_each_call_and_in_the_right_tensor(device, log):
    def fn(total, x):
        total += layer(x, x)
        return total.sum()

    compiled, x = log.compile(fn), torch.randn(8, 8, device=device)
    ours, eagers = ([torch.zeros(8, 8, device=device) for _ in range(2)] for _ in range(2))
    for k in (0, 0, 0, 1, 1, 0, 1):
        x = x.roll(1)
        torch.testing.assert_close((compiled(ours[k], x), ours), (fn(eagers[k], x), eagers), **TOLERANCE)
    assert len(log.replays) == 5 and ours[0]._version == 4
    with pytest.warns(fxfuser.FallbackWarning, match="overlaps"):
        compiled(ours[0], ours[0][:])
    fn(eagers[0], eagers[0][:])
    torch.testing.assert_close(ours, eagers, **TOLERANCE)


def test_each_replay_draws_anew_and_follows_the_seed(device, log):
    def fn(x):
        return F.dropout(x @ x, 0.5) + torch.rand_like(x)

    x, draws = torch.randn(16, 16, device=device), []
    for compiled in (torch.compile(fn, backend="fxfuser"), log.compile(fn)):
        torch.manual_seed(1)
        draws.append([compiled(x) for _ in range(4)])
    torch.testing.assert_close(*draws)
    assert not torch.equal(*draws[1][2:]) and len(log.replays) == 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_gives_eagers_parameters(device, log, dynamic):
    models = [perceptron(device)]
    models[0].insert(1, torch.nn.BatchNorm1d(16, device=device))
    models.append(copy.deepcopy(models[0]))
    for model, run in zip(models, (log.compile(models[0], dynamic=dynamic), models[1]), strict=True):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        torch.manual_seed(1)
        batches = [torch.randn(6 + k % 2 * dynamic, 8, device=device) for k in range(8)]
        for step, batch in enumerate(batches[:2] * 2 + batches):  # At first a batch stays at its address.
            run(batch).square().mean().backward()
            if step % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close(*(model.state_dict() for model in models), **TOLERANCE)
    assert len(log.replays) >= (18 if dynamic else 21)


def attention(x):
    return F.scaled_dot_product_attention(x * 2, x.sin(), x.cos(), is_causal=True)


@pytest.mark.parametrize(
    "body", [attention, lambda x: (x * torch.rand_like(x)).sin() @ x.mT], ids=["attention", "draw"]
)
def test_a_checkpoint_with_an_op_that_may_draw_is_replayed(device, log, body):
    def fn(x):
        return checkpoint(lambda x: body(x).tanh(), x, use_reentrant=False).sum(-1).cos()

    x, outcomes = torch.randn(1, 2, 8, 16, device=device, requires_grad=True), []
    for run in (log.compile(fn), fn):
        torch.manual_seed(1)
        outcomes.append([torch.autograd.grad(run(x).sum(), x) for _ in range(4)])
    torch.testing.assert_close(*outcomes, **TOLERANCE)
    assert len(log.replays) >= 5


def test_a_custom_op_updates_its_argument_in_a_replay(device, log):
    def fn(cache, x):
        add_into(cache[1], x.sin())
        return cache.sum(0)

    compiled, (ours, eagers) = log.compile(fn), torch.zeros(2, 3, 8, device=device)
    for x in torch.randn(4, 8, device=device):
        torch.testing.assert_close((compiled(ours, x), ours), (fn(eagers, x), eagers), **TOLERANCE)
    assert len(log.replays) == 3


def test_saved_tensors_outlive_later_forwards(device, log):
    model = perceptron(device)
    compiled, parameters = log.compile(model), [*model.parameters()]
    for _ in range(3):
        inputs, gradients = torch.randn(3, 6, 8, device=device), []
        for run in (compiled, model):
            losses = [run(x).square().sum() for x in inputs]
            gradients.append([torch.autograd.grad(losses[k], parameters, retain_graph=True) for k in (1, 0, 2, 1)])
            del losses
        torch.testing.assert_close(*gradients, **TOLERANCE)
    assert len(log.replays) >= 16


def test_a_result_that_is_saved_still_notices_an_update(device, log):
    compiled, w = log.compile(lambda x, w: (x @ w).exp()), torch.randn(4, 4, device=device, requires_grad=True)
    for _ in range(3):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            compiled(torch.ones_like(w), w).add_(1).sum().backward()
    assert len(log.replays) == 2


def test_modules_that_share_a_graph_get_a_recording_each(device, log):
    models, x = [perceptron(device) for _ in range(3)], torch.randn(6, 8, device=device)
    compiled = log.compile(lambda model, x: model(x))
    for mode in (torch.inference_mode, torch.inference_mode, torch.no_grad, torch.no_grad, torch.no_grad):
        with mode():
            torch.testing.assert_close([compiled(m, x) for m in models], [m(x) for m in models], **TOLERANCE)
    assert len(log.replays) >= 9 and len(set(log.replays[-3:])) == 3


@pytest.mark.parametrize("limit", ["count", "bytes"])
def test_recordings_are_bounded_and_idle_ones_make_room(device, log, limit, monkeypatch):
    if limit == "count":
        monkeypatch.setattr(replay, "MOST_RECORDINGS", 1)
    else:
        monkeypatch.setattr(replay, "_SHARE_OF_MEMORY", 1 << 50)
    monkeypatch.setattr(replay, "_IDLE_CALLS", 8)
    compiled, w = log.compile(layer, dynamic=True), torch.randn(16, 16, device=device)
    with one_warning("as many recordings as it may keep"):
        for rows in [2, 3, 4] * 4:
            x = torch.randn(rows, 16, device=device)
            torch.testing.assert_close(compiled(x, w), layer(x, w), **TOLERANCE)
        assert len(log.replays) == 3
        for _ in range(8):
            torch.testing.assert_close(compiled(x, w), layer(x, w), **TOLERANCE)
    assert len(log.replays) == 6


def test_sizes_that_never_repeat_are_not_recorded(device, log, monkeypatch):
    monkeypatch.setattr(replay, "_REMEMBERED_CALLS", 3)
    compiled, w = log.compile(layer, dynamic=True), torch.randn(16, 16, device=device)
    with one_warning("keep changing"):
        for rows in range(2, 9):
            torch.testing.assert_close(compiled(w[:rows], w.t()), layer(w[:rows], w.t()), **TOLERANCE)
    assert not log.replays


def test_a_float_that_changes_is_not_frozen(device, log):
    def fn(x, k):
        return (x @ x).sin() * k

    compiled, x = log.compile(fn, dynamic=True), torch.randn(8, 8, device=device, requires_grad=True)
    with one_warning("float that changes"):
        for k in (0.5, 0.5, 0.5, 1.5, 0.0, 0.0, -0.0, 0.5):
            torch.testing.assert_close(*(observe(run, [x, k]) for run in (compiled, fn)), **TOLERANCE)
            assert torch.equal(compiled(x, k).signbit(), fn(x, k).signbit())
    assert len(log.replays) >= 12


def test_threads_get_their_own_results(device, log):
    # In torch 2.11, threads inside a function compiled with `fullgraph=True` can switch compiling off for the process.
    compiled, w, results = log.compile(layer, fullgraph=False), torch.randn(8, 8, device=device), {}
    inputs = torch.randn(4, 4, 8, device=device)
    compiled(inputs[0], w)

    def work(k):
        results[k] = [compiled(inputs[k], w) for _ in range(20)]

    threads = [threading.Thread(target=work, args=(k,)) for k in range(4)]
    for _ in range(2):
        compiled(inputs[1], w)
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(results, {k: [layer(inputs[k], w)] * 20 for k in range(4)}, **TOLERANCE)
    assert len(log.replays) == 82


@torch.library.custom_op("fxfuser_test::unsafe", mutates_args=[], tags=(torch.Tag.cudagraph_unsafe,))
def unsafe(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@torch.library.custom_op("fxfuser_test::syncing", mutates_args=[])
def syncing(x: torch.Tensor) -> torch.Tensor:
    return x * x.sum().item()


unsafe.register_fake(torch.empty_like)
syncing.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: (x * 2).nonzero() + 1, "nonzero.default brings a size"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, [x * 2]), "cond runs Python"),
        (lambda x: unsafe(x * 2), "is tagged cudagraph_unsafe"),
    ],
)
def test_a_graph_that_cannot_be_captured_says_why_once(device, log, fn, reason):
    compiled = log.compile(fn)
    with one_warning(reason):
        for x in torch.randn(4, 9, device=device):
            torch.testing.assert_close(compiled(x.relu() - x[0].relu()), fn(x.relu() - x[0].relu()))
    assert not log.replays


def test_cpu_tensors_say_why_once():
    warn_once.cache_clear()
    compiled, x = torch.compile(layer, backend="fxfuser", mode="reduce-overhead"), torch.randn(8, 8)
    with one_warning("it holds a CPU tensor"), fxfuser.runtime.emulator.record_traffic() as launches:
        torch.testing.assert_close([compiled(x, x) for _ in range(3)], [layer(x, x)] * 3, **TOLERANCE)
    assert len(launches) == 3


on_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])


@on_gpu
def test_a_capture_that_fails_leaves_torch_in_order(device, log):
    def fn(x):
        return syncing(x.sin() + torch.rand_like(x).floor()).cos()

    compiled, sound, x = log.compile(fn), log.compile(layer), torch.randn(8, 8, device=device)
    for _ in range(3):
        sound(x, x)
    with one_warning("its capture failed"):
        for _ in range(4):
            torch.testing.assert_close(compiled(x), fn(x), **TOLERANCE)
    other = log.compile(lambda x: layer(x, x.t()))
    for _ in range(3):
        torch.testing.assert_close((sound(x, x), other(x)), (layer(x, x), layer(x, x.t())), **TOLERANCE)
    assert len(log.replays) == 7


@on_gpu
def test_a_caller_can_capture_it_and_change_streams(device, log):
    def fn(x):
        return (x @ x).sum() + (x.t() @ x).amax()

    compiled, x = log.compile(fn), torch.rand(1024, 1024, device=device)
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()) * 2:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.testing.assert_close(compiled(x), fn(x), **TOLERANCE)
    assert len(set(log.replays)) == 2
    with one_warning("its caller is capturing"), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = compiled(x)
    x.sqrt_()
    graph.replay()
    torch.testing.assert_close(result, fn(x), **TOLERANCE)


@on_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_trains(device, log, dtype):
    def fn(x):
        return F.scaled_dot_product_attention(x * 2, x.sin(), x.cos(), is_causal=True) + 1

    compiled, plain = log.compile(fn), torch.compile(fn, backend="fxfuser")
    for _ in range(5):
        x = torch.randn(2, 2, 32, 64, device=device, dtype=dtype, requires_grad=True)
        torch.testing.assert_close(*(torch.autograd.grad(run(x).square().sum(), x) for run in (compiled, plain)))
    assert len(log.replays) >= 7


@on_gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_triton_kernels_are_tuned_and_then_replayed(device, log, dynamic):
    pytest.importorskip("triton")
    from triton_support import add_into_tuned, doubled

    def fn(cache, x):
        add_into_tuned(cache[1], doubled(x))
        return cache.sum(0)

    compiled, (ours, eagers) = log.compile(fn, dynamic=dynamic), torch.zeros(2, 3, 300, device=device)
    for x in torch.randn(5, 300, device=device):
        torch.testing.assert_close((compiled(ours, x), ours), (fn(eagers, x), eagers), **TOLERANCE)
    assert len(log.replays) == 4


@on_gpu
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_model_with_lora_and_checkpointing_is_replayed(device, log, dropout):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 40}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1, use_cache=False))
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_dropout=dropout, init_lora_weights=False))
    model.gradient_checkpointing_enable()
    model.disable_input_require_grads()  # Dynamo cannot trace this hook, which only reentrant checkpoints need.
    model, ids, gradients = model.to(device).train(), torch.randint(40, (2, 16), device=device), []
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for run in (log.compile(model, fullgraph=False), torch.compile(model, backend="fxfuser") if dropout else model):
        torch.manual_seed(1)
        gradients.append([torch.autograd.grad(run(input_ids=ids, labels=ids).loss, trained) for _ in range(4)])
    torch.testing.assert_close(*gradients, **TOLERANCE)
    assert len(log.replays) >= 5 and any("attention" in op for op in Report(log.ran).fallbacks)


@on_gpu
def test_memory_stops_growing_over_many_shapes(device, log, monkeypatch):
    monkeypatch.setattr(replay, "MOST_RECORDINGS", 4)
    monkeypatch.setattr(replay, "_IDLE_CALLS", 4)
    compiled, w, reserved = log.compile(layer, dynamic=True), torch.randn(512, 512, device=device), []
    for rows in range(4000, 3960, -1):
        for _ in range(2):
            compiled(torch.randn(rows, 512, device=device), w)
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
    assert len(log.replays) == 40 and max(reserved[20:]) <= max(reserved[:20])

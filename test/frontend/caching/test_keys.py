"""Each part of the program cache's key: a change of that part alone is a miss, and gives eager's results."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import backends
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import deterministic
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from fxfuser.core.options import Options
from fxfuser.core.torch_internals import is_cache_enabled
from fxfuser.frontend.caching import keys
from fxfuser.language.target import Target
from fxfuser.runtime import saving


def scaled(x, y):
    return (x * 2 + y).relu()


def pair(*shape, **settings):
    return [torch.randn(shape or (4, 6), **settings) for _ in range(2)]


def setting(owner, name, value):
    return lambda: mock.patch.object(owner, name, value)


@contextlib.contextmanager
def switched(set_to, value, old):
    set_to(value)
    try:
        yield
    finally:
        set_to(old)


def flag(owner, name, value):
    return lambda: switched(functools.partial(setattr, owner, name), value, getattr(owner, name))


ALL_OF_SDPA = [
    *(SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION),
    *(SDPBackend.CUDNN_ATTENTION, SDPBackend.OVERRIDEABLE),
]
# By the words with which a miss names it.
STATES = {
    "fxfuser": setting(saving, "_source_digest", lambda: "edited"),
    "torch": setting(torch, "__version__", "2.12.9"),
    "torch.is_grad_enabled()": torch.no_grad,
    "torch.is_anomaly_enabled()": lambda: torch.autograd.set_detect_anomaly(True),
    "torch.get_default_dtype()": lambda: switched(torch.set_default_dtype, torch.float64, torch.float32),
    "torch.are_deterministic_algorithms_enabled()": lambda: switched(torch.use_deterministic_algorithms, True, False),
    "torch.is_deterministic_algorithms_warn_only_enabled()": lambda: switched(
        lambda warns: torch.use_deterministic_algorithms(False, warn_only=warns), True, False
    ),
    "torch.is_autocast_cache_enabled()": lambda: switched(torch.set_autocast_cache_enabled, False, True),
    "autocast for cpu": lambda: torch.autocast("cpu"),
    "autocast for cuda": lambda: switched(functools.partial(torch.set_autocast_enabled, "cuda"), True, False),
    "torch.backends.cuda.matmul.fp32_precision": flag(backends.cuda.matmul, "fp32_precision", "tf32"),
    "torch.backends.cuda.matmul.allow_fp16_accumulation": flag(backends.cuda.matmul, "allow_fp16_accumulation", True),
    "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction": flag(
        backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", False
    ),
    "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction": flag(
        backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False
    ),
    **{
        f"torch.backends.cuda.{kind}_sdp_enabled": functools.partial(
            switched, getattr(backends.cuda, f"enable_{kind}_sdp"), False, True
        )
        for kind in ("flash", "mem_efficient", "cudnn", "math")
    },
    "torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed": lambda: switched(
        backends.cuda.allow_fp16_bf16_reduction_math_sdp, True, False
    ),
    "the order of SDPA's backends": lambda: sdpa_kernel(ALL_OF_SDPA, set_priority=True),
    "torch.backends.cudnn.enabled": flag(backends.cudnn, "enabled", False),
    "torch.backends.cudnn.deterministic": flag(backends.cudnn, "deterministic", True),
    "torch.backends.cudnn.benchmark": flag(backends.cudnn, "benchmark", True),
    "torch.backends.cudnn.conv.fp32_precision": flag(backends.cudnn.conv, "fp32_precision", "ieee"),
    "torch.backends.mkldnn.enabled": flag(backends.mkldnn, "enabled", False),
    "torch.backends.opt_einsum.enabled": lambda: mock.patch.dict(vars(backends.opt_einsum), enabled="other"),
    "torch.backends.opt_einsum.strategy": lambda: mock.patch.dict(vars(backends.opt_einsum), strategy="optimal"),
    "torch.utils.deterministic.fill_uninitialized_memory": flag(deterministic, "fill_uninitialized_memory", False),
    "torch._functorch.config.activation_memory_budget": lambda: torch._functorch.config.patch(
        activation_memory_budget=0.5
    ),
    "torch.compiler.config.cache_key_tag": lambda: torch.compiler.config.patch(cache_key_tag="mine"),
    "torch._inductor.config.enable_auto_functionalized_v2": lambda: torch._inductor.config.patch(
        enable_auto_functionalized_v2=False
    ),
    "torch._inductor.config.unsafe_marked_cacheable_functions": lambda: torch._inductor.config.patch(
        unsafe_marked_cacheable_functions={"mine.function": "1"}
    ),
    "view replay": lambda: torch.autograd.grad_mode._force_original_view_tracking(True),
    "forward-mode AD": torch.autograd.forward_ad.dual_level,
    "whether the function names set_": setting(keys, "may_call_set", lambda: True),
}
OPTIONS = {
    "strict": False,
    "skip_unused": False,
    "eager_random": True,
    "check_bounds": True,
    "verify": True,
    "mode": "max-autotune-no-cudagraphs",
    "disable": ["fuse_ops"],
}


def is_named(cache, name):
    return any(f"it was saved where {name} was" in message for message in cache.messages)


@pytest.mark.parametrize("name", STATES)
def test_a_release_or_a_flag(cache, name):
    args = pair()
    assert not cache.check(scaled, args)
    with STATES[name]():
        assert not cache.check(scaled, args) and is_named(cache, name), cache.messages
        assert cache.check(scaled, args)
    assert cache.check(scaled, args)


def test_inference_mode(cache):
    args = pair()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert [cache.check(scaled, args) for _ in range(2)] == [False, True]


def test_each_flag_and_option_has_a_case():
    flags = {f"torch.backends.{name}" for name in keys._FLAGS} | {f"torch.{s.__name__}()" for s in keys._STATES}
    assert flags - STATES.keys() == {"torch.is_inference_mode_enabled()"}
    assert vars(Options()).keys() - OPTIONS.keys() == {"dump", "cpu"}  # With these there is no program to cache.


@pytest.mark.filterwarnings("ignore::fxfuser.ModeWarning")
@pytest.mark.parametrize("name", OPTIONS)
def test_an_option(cache, name):
    assert not cache.check(scaled, pair())
    assert not cache.check(scaled, pair(), options={name: OPTIONS[name]}) and is_named(cache, f"the option {name}")


def test_the_digest_of_the_source_covers_each_file(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_PACKAGE", tmp_path)
    (file := tmp_path / "lowering/ops/new.py").parent.mkdir(parents=True)
    digests = [file.write_text(text) and saving._source_digest.__wrapped__() for text in ("a = 1", "a = 2", "a = 1")]
    assert digests[0] == digests[2] != digests[1]


@pytest.mark.parametrize(
    ("target", "memory", "name"),
    [
        (Target(84, 1, 100 << 10, (8, 6)), 80, "cuda:0"),
        (Target(largest_cluster=8), 80, "cuda:0"),
        (Target(bandwidth=4.8e12), 80, "the model of cuda:0"),
        (Target(), 40, "the model of cuda:0"),
    ],
    ids=["architecture", "clusters", "speed", "memory"],
)
def test_the_gpu(cache, monkeypatch, target, memory, name):
    monkeypatch.setattr(keys, "gpus_of", lambda module: [torch.device("cuda", 0)])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    hits = []
    for each, gibibytes in ((Target(), 80), (Target(), 80), (target, memory)):
        for module in (keys, saving):
            monkeypatch.setattr(module, "target_of", lambda device, each=each: each)
        monkeypatch.setattr(keys, "memory_of", lambda device, gibibytes=gibibytes: gibibytes << 30)
        hits.append(cache.check(scaled, pair()))
    assert hits == [False, True, False] and is_named(cache, name)


def function_of(source, file="/one/model.py", blank_lines=0):
    exec(compile("\n" * blank_lines + f"def fn(x, y):\n    return {source}", file, "exec"), names := dict(globals()))
    return names["fn"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("x * 2 + y", "x * 3 + y"),
        ("x * 2 + y", "x * 2 - y"),
        ("(x * 0.0).copysign(y).reciprocal() * y", "(x * -0.0).copysign(y).reciprocal() * y"),
        ("x.sin() + y - x", "x.sin() + y - y"),
        ("F.gelu(x) + y", "F.gelu(x, approximate='tanh') + y"),
        ("x[1:3] + y[:2]", "x[2:4] + y[:2]"),
        [f"torch.cond(y.sum() < 99, lambda x: x + {k}, lambda x: -x, (x,))" for k in (1, 2)],
    ],
    ids=["constant", "op", "signed zero", "operand", "keyword", "slice", "subgraph"],
)
def test_the_graph(cache, first, second):
    assert [cache.check(function_of(source), pair()) for source in (first, second, first)] == [False, False, True]


def test_the_lines_that_errors_quote_but_not_their_folder(cache):
    assert not cache.check(function_of("x + y"), pair())
    assert cache.check(function_of("x + y", "/another/model.py"), pair())
    assert not cache.check(function_of("x + y", blank_lines=1), pair())
    assert is_named(cache, "the digest of its source lines")


ARGUMENTS = {
    "shape": lambda: pair(4, 7),
    "dtype": lambda: pair(dtype=torch.float64),
    "strides": lambda: [x.t() for x in pair(6, 4)],
    "offset": lambda: [x[1:] for x in pair(5, 6)],
    "gradient": lambda: pair(requires_grad=True),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_an_argument(cache, name):
    assert not cache.check(scaled, pair()) and not cache.check(scaled, ARGUMENTS[name]())


def test_whether_an_argument_is_a_parameter_or_shares_its_memory(cache):
    def hits(x, y):
        def fn(x, y):
            x.mul_(2)
            return x + y

        cache.restart()
        expected = x * 2 + (y * 2 if y.data_ptr() == x.data_ptr() else y)
        with torch.no_grad():
            torch.testing.assert_close(torch.compile(fn, backend="fxfuser")(x, y), expected)
        return cache.has_hit

    x, y = pair()
    assert [hits(x, y), hits(x, y), hits(x, x.view(4, 6)), hits(torch.nn.Parameter(x, False), y)] == [0, 1, 0, 0]


def test_the_range_of_a_symbolic_size(cache):
    def bounded(low):
        x = torch.randn(8, 6)
        torch._dynamo.mark_dynamic(x, 0, min=low, max=64)
        cache.restart()
        torch.testing.assert_close(torch.compile(scaled, backend="fxfuser")(x, x[0].clone()), scaled(x, x[0]))
        return cache.has_hit

    assert [bounded(2), bounded(2), bounded(4)] == [False, True, False]
    assert is_named(cache, "what is known of its symbolic sizes")


def test_the_guards_that_compiling_adds_on_a_size_pick_the_entry_and_come_with_a_hit(cache):
    def fn(x):
        return F.interpolate(x, scale_factor=1.2, mode="linear") + 1  # It is a copy if the length stays the same.

    kept, stretched = ([torch.randn(2, 3, length)] for length in (4, 10))
    assert not cache.check(fn, kept, dynamic=True)
    assert not cache.check(fn, stretched, dynamic=True) and "guards do not hold" in cache.messages[0]
    assert cache.check(fn, kept, stretched, dynamic=True) and len(cache.messages) >= 2


def test_the_guards_that_compiling_adds_on_a_float(cache):
    def fn(x, p):
        return F.dropout(x, p) * 2

    x = torch.ones(64)
    for is_warm in (False, True):
        cache.restart()
        compiled = torch.compile(fn, backend="fxfuser", dynamic=True)
        assert torch.equal(compiled(x, 0.0), x * 2) and cache.has_hit == is_warm
        assert set(compiled(x, 0.5).tolist()) == {0, 4}


def test_a_checkpoints_policy_needs_a_cache_hash(cache):
    def hits(policy, cache_hash=None):
        contexts = functools.partial(create_selective_checkpoint_contexts, lambda *args, **kwargs: policy)
        contexts.cache_hash = cache_hash
        args = pair(requires_grad=True)
        return cache.check(lambda x, y: checkpoint(scaled, x, y, use_reentrant=False, context_fn=contexts), args)

    save, repeat = CheckpointPolicy.MUST_SAVE, CheckpointPolicy.MUST_RECOMPUTE
    assert [hits(save), hits(save), hits(save, "a"), hits(save, "a"), hits(repeat, "b")] == [0, 0, 0, 1, 0]


def test_a_custom_op_is_cached_only_if_none_of_its_code_is_traced(cache):
    def redefined(factor):
        @torch.library.custom_op("cache_test::times", mutates_args=())
        def times(x: torch.Tensor) -> torch.Tensor:
            return x * factor

        times.register_fake(torch.empty_like)
        times.register_autograd(lambda ctx, gradient: gradient * factor)
        return lambda x, y: torch.ops.cache_test.times(x) + y * y

    assert [cache.check(redefined(factor), pair()) for factor in (2, 3)] == [False, True]
    assert [cache.check(redefined(factor), pair(requires_grad=True)) for factor in (2, 3)] == [False, False]
    assert "or of its backward, would be traced" in cache.messages[0]


def test_a_composite_op_of_the_users_is_a_miss(cache):
    for factor in (2, 3):
        with torch.library._scoped_library("cache_test_2", "FRAGMENT") as library:
            library.define("times(Tensor x) -> Tensor")
            library.impl("times", lambda x, factor=factor: x * factor, "CompositeImplicitAutograd")
            assert not cache.check(lambda x, y: torch.ops.cache_test_2.times(x) + y, pair())


def test_a_function_that_torch_would_not_cache_is_a_miss(cache):
    factors = []

    @torch.compiler.allow_in_graph
    def times(x):
        return x * factors[-1]

    for factor in (2, 3):
        factors.append(factor)
        assert not cache.check(lambda x, y: times(x) + y, pair()) and "times, which torch does not" in cache.messages[0]


def test_a_tensor_that_the_graph_holds_is_not_baked_in(cache):
    constants = []

    @torch.compiler.assume_constant_result
    def constant():
        return constants[-1]

    for value, is_warm in zip([*pair(), torch.randn(6)], (False, True, False), strict=True):
        constants.append(value)
        assert cache.check(lambda x, y: x * constant() + y, pair()) == is_warm


def test_a_tensor_subclass_is_a_miss(cache):
    x, y = pair()
    result = torch.compile(scaled, backend="fxfuser")(TwoTensor(x, y), y)
    torch.testing.assert_close([result.a, result.b], [scaled(x, y), scaled(y, y)])
    assert cache.built and not cache.entries and "code of TwoTensor" in cache.messages[0]


def test_other_tests_run_without_the_cache():
    assert not is_cache_enabled()


def test_torchs_switch_turns_it_off(cache):
    assert not cache.check(scaled, pair())
    with torch.compiler.config.patch(force_disable_caches=True):
        assert not cache.check(scaled, pair()) and "switched off" in cache.messages[0]

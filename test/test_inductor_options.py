"""Inductor's options and modes, given to fxfuser."""

import warnings

import pytest
import torch
import torch.nn.functional as F

from fxfuser.core.options import read_options
from fxfuser.core.warnings import warn_once


@pytest.mark.parametrize(
    ("options", "mode"),
    [
        ({"triton.cudagraphs": True}, "reduce-overhead"),
        ({"max_autotune": True}, "max-autotune-no-cudagraphs"),
        ({"max-autotune": True, "triton.cudagraphs": True}, "max-autotune"),
        ({"triton.cudagraphs": False, "mode": "max-autotune"}, "max-autotune-no-cudagraphs"),
        ({"max_autotune": False}, "default"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_switch_sets_its_half_of_the_mode(options, mode):
    assert read_options(None, options).mode == mode


def test_a_switch_overrides_the_variable(monkeypatch):
    monkeypatch.setenv("FXFUSER_MODE", "max-autotune")
    assert read_options(None, {"max_autotune": False}).mode == "reduce-overhead"


def test_fallback_random_gives_eagers_masks(device):
    def masked(fn):
        torch.manual_seed(1)
        return fn(torch.ones(256, device=device))

    def fn(x):
        return F.dropout(x * 2)

    assert torch.equal(masked(torch.compile(fn, backend="fxfuser", options={"fallback_random": True})), masked(fn))
    assert not torch.equal(masked(torch.compile(fn, backend="fxfuser")), masked(fn))


def test_the_other_options_are_ignored_with_one_warning():
    warn_once.cache_clear()
    options = {"shape_padding": True, "triton.cudagraphs": True, "coordinate_descent_tuning": True}
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert read_options(None, options) == read_options(None, options) == read_options("reduce-overhead")
    (warning,) = caught
    assert str(warning.message).endswith("Inductor's: coordinate_descent_tuning, shape_padding")


def test_a_mode_that_only_inductor_has_is_the_default():
    warn_once.cache_clear()
    with pytest.warns(UserWarning, match="ignores Inductor's mode 'lite'"):
        assert read_options("lite") == read_options()


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"triton.cudagraph": True}, ValueError, "no option 'triton.cudagraph'; the nearest is 'triton.cudagraphs'"),
        ({"max_autotune": 1}, TypeError, "'max_autotune' must be True or False, not 1"),
    ],
)
def test_a_bad_option_is_an_error(options, error, text):
    with pytest.raises(error, match=text):
        read_options(None, options)

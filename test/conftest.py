import tempfile

import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_and_strict(monkeypatch, tmp_path_factory):
    """A kernel that cannot be built fails its test, and no test sees another's compiled code."""
    monkeypatch.setenv("FXFUSER_STRICT", "1")
    monkeypatch.setenv("FXFUSER_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "kernel cache"))
    for name in ("FXFUSER_SKIP_UNUSED", "FXFUSER_EAGER_RANDOM", "FXFUSER_DUMP", "FXFUSER_MODE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.getbasetemp()))  # Reproducers go there.
    torch.compiler.reset()
    torch.manual_seed(0)
    # In torch 2.11, threads that call a function compiled with `dynamic=False` can leave this off for the process.
    with torch._dynamo.config.patch(automatic_dynamic_shapes=True):
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The emulator, and the GPU where there is one."""
    return request.param


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))

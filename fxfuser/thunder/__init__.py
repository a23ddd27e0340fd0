"""fxfuser as a fusion executor of Lightning Thunder. Import this before `thunder` itself."""

from fxfuser.thunder import loading

loading.load_thunder()

from fxfuser.thunder.executor import fxfuser_ex  # noqa: E402
from fxfuser.thunder.explaining import explain  # noqa: E402

__all__ = ["explain", "fxfuser_ex"]

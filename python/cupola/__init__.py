"""A torch.compile backend that writes its own CUDA and CPU kernels: torch.compile(model, backend="cupola")."""

from cupola import _build

_build.check_torch_version()

from cupola._backend import backend  # noqa: E402
from cupola._build import cmake_prefix_path  # noqa: E402
from cupola._C import stats  # noqa: E402
from cupola._explain import Kernel, Refusal, Report, explain  # noqa: E402
from cupola._load import Model, load  # noqa: E402
from cupola._save import save  # noqa: E402
from cupola._timing import benchmark, do_bench, register_timer  # noqa: E402
from cupola._torchscript import lower_torchscript  # noqa: E402
from cupola._tuning import register_tuning  # noqa: E402

__all__ = [
    "Kernel",
    "Model",
    "Refusal",
    "Report",
    "backend",
    "benchmark",
    "cmake_prefix_path",
    "do_bench",
    "explain",
    "load",
    "lower_torchscript",
    "register_timer",
    "register_tuning",
    "save",
    "stats",
]

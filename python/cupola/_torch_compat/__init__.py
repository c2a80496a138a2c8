"""The one door to torch's private names. Unless a comment gives versions, each is needed from 2.11 to 2.16.

This module loads nothing that `import torch` has not. Most of its neighbours take seconds to import.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._C import _AutoDispatchBelowADInplaceOrView as below_autograd
from torch._C import _DisableAutocast as without_autocast
from torch._C import _dispatch_has_kernel as has_schema
from torch._C import _get_sdp_priority_order as attention_priorities
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._library.custom_ops import CustomOpDef
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket, TorchBindOpOverload
from torch._prims_common import clone_preserve_strides, suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.node import _side_effectful_functions as functions_with_effects
from torch.jit._recursive import wrap_cpp_module
from torch.nn.attention import _sdpa_kernel as choose_attention_kernels
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode, is_traceable_wrapper_subclass
from torch.utils._python_dispatch import _disable_current_modes as without_modes
from torch.utils._pytree import _get_node_type as tree_node_type

# What Dynamo makes of `x.data`.
data_of = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
foreach_copy = torch._foreach_copy_
log_usage = torch._C._log_api_usage_once  # Each module does so when it is made.


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def is_composite(op: OpOverload) -> bool:
    return bool(op._can_decompose())


def registered_overload(op: CustomOpDef) -> OpOverload:
    return op._opoverload


def cpp_module_of(module: torch.jit.ScriptModule) -> Any:
    return module._c


def guards_of(program: Any) -> list[str]:
    """Those of an exported program, as Python."""
    return list(program._guards_code)


def identity_of(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def memory_of(value: Any) -> int:
    """The same number for tensors that share a storage, and 0 for anything that has none."""
    is_plain = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return identity_of(value.untyped_storage()) if is_plain and not is_traceable_wrapper_subclass(value) else 0


def was_updated(tensor: torch.Tensor) -> bool:
    """In place, by itself or through a view."""
    return tensor._version > 0


def holders_of(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def has_static_address(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "_dynamo_static_input_type")


@contextlib.contextmanager
def dispatching_to(mode: Any) -> Iterator[None]:
    """`with mode` would also set flags that every thread reads."""
    _push_mode(mode)
    try:
        yield
    finally:
        _pop_mode()

"""The operators that take functions, or that wrap other operators."""

from torch._higher_order_ops import auto_functionalize
from torch._higher_order_ops._invoke_quant import InvokeQuant, invoke_quant, invoke_quant_packed
from torch._higher_order_ops.effects import with_effects
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_functional

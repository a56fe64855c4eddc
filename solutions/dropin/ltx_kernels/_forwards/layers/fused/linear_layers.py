"""Reads what a Linear computes, with or without a LoRA, and whether our GEMM should compute it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ...._operators.autograd import NEEDS_GRADIENT
from ...._operators.library import unsupported_wgmma_reason
from ...._operators.quantise import MAX_WIDTH, WIDTH_MULTIPLE
from ... import thresholds
from ...dispatch import is_autocast_away, is_training
from ...thresholds import TOO_SMALL
from ...usage import LINEAR, count
from .lora import Adapter, is_plain_lora, read_adapters
from .plain import is_plain, is_static, unsupported_operands_reason, weight_and_bias

_VECTOR = 8


class Scaling(NamedTuple):
    """What a layer has besides, if its weight is 8-bit codes."""

    #: Of the weight's rows.
    scales: Tensor
    #: The last arguments of `quantise`, for the layer's input.
    recipe: tuple[Tensor | None, int, str]
    #: Layers that have the same key make the same codes of an input.
    input_key: int


class LinearLayer(NamedTuple):
    """`x @ weight.T + bias`, and what its adapters add."""

    #: The nn.Linear that holds the weight.
    base: nn.Module
    weight: Tensor
    bias: Tensor | None
    adapters: Sequence[Adapter]
    scaling: Scaling | None = None

    def is_training(self, *inputs: Tensor | None) -> bool:
        if not torch.is_grad_enabled():  # No tensor matters then.
            return is_training()
        of_adapters = [x for each in self.adapters for x in (*each.downs, each.up)]
        return is_training(*inputs, self.weight, self.bias, *of_adapters)

    def flops(self, input: Tensor) -> int:
        return 2 * math.prod(input.shape[:-1]) * self.weight.numel()

    def count_flops(self, input: Tensor, reason: str) -> None:
        if not is_dynamo_compiling():
            count(self.base, LINEAR, reason, self.flops(input))


class ScaledLinear(nn.Linear):
    """What our forwards know of the layers that `quantize` makes."""

    def read(
        self, input: Tensor, tail: Tensor | None, adapters: Sequence[Adapter]
    ) -> LinearLayer | None:
        """The layer with its codes as the weight; or None if our kernel cannot take these."""
        raise NotImplementedError


def read_linear(module: Any, input: Tensor, tail: Tensor | None = None) -> LinearLayer | None:
    """What `module` would do to `input`; or None if it is anything else, and must be called."""
    if type(module) is not nn.Linear and not isinstance(module, ScaledLinear):
        return read_lora_linear(module, input, tail) if is_plain_lora(module) else None
    return _read_base(module, input, tail, ())


def read_lora_linear(module: Any, input: Tensor, tail: Tensor | None = None) -> LinearLayer | None:
    """Likewise for peft's LoRA Linear, from within its forward, so that its hooks have run."""
    adapters = read_adapters(module, input)
    return (
        None
        if adapters is None
        else _read_base(module._modules["base_layer"], input, tail, adapters)
    )


def _read_base(
    linear: Any, input: Tensor, tail: Tensor | None, adapters: Sequence[Adapter]
) -> LinearLayer | None:
    if not is_plain(linear, nn.Linear):
        is_scaled = isinstance(linear, ScaledLinear) and is_plain(linear, type(linear))
        return linear.read(input, tail, adapters) if is_scaled else None
    layer = LinearLayer(linear, *weight_and_bias(linear), adapters)
    return read_torchao(layer, input, tail) if unsupported_layer_reason(layer, input) else layer


def is_row_wise_fp8(weight: Any) -> bool:
    """Whether torchao multiplies by `weight` as our kernel would: in e4m3, with the input too."""
    return (
        type(weight).__name__ == "Float8Tensor"
        and type(weight).__module__.startswith("torchao.")
        and weight.qdata.dtype == torch.float8_e4m3fn
        and weight.scale.shape == (weight.shape[0], 1)
        and (of_input := weight.act_quant_kwargs) is not None
        and type(of_input.granularity).__name__ == "PerRow"
        and getattr(of_input.granularity, "dim", -1) == -1
        and of_input.float8_dtype == torch.float8_e4m3fn
        and of_input.hp_value_lb is None
        and of_input.hp_value_ub is None
    )


def read_torchao(layer: LinearLayer, input: Tensor, tail: Tensor | None) -> LinearLayer | None:
    """`layer` with views of its torchao weight's codes and scales, if our kernel can take them."""
    weight: Any = layer.weight
    if (
        not is_row_wise_fp8(weight)
        or unsupported_operands_reason(input, layer.bias, differentiable=True)
        or (weight.dtype, weight.qdata.device) != (input.dtype, input.device)
        or weight.scale.dtype != torch.float32
        or not (weight.qdata.is_contiguous() and weight.scale.is_contiguous())
        or is_autocast_away(input)
        or unsupported_shape_reason(*weight.shape)
    ):
        return None
    scaling = Scaling(weight.scale.view(-1), (None, 1, "fp8"), input_key=0)
    layer = LinearLayer(
        layer.base, weight.qdata.view(torch.uint8), layer.bias, layer.adapters, scaling
    )
    return None if unsupported_inference_reason(layer, input, tail) else layer


def unsupported_shape_reason(n: int, k: int) -> str:
    """Why a weight of this shape cannot be 8-bit codes, or ""."""
    if n % WIDTH_MULTIPLE or k % WIDTH_MULTIPLE or not 0 < k <= MAX_WIDTH:
        return f"its weight is not [16 * n, 16 * k], with at most {MAX_WIDTH} columns"
    return ""


def unsupported_layer_reason(layer: LinearLayer, input: Tensor) -> str:
    """Why only torch's own forward can apply the weight and the bias of `layer`, or ""."""
    if reason := unsupported_operands_reason(input, layer.weight, layer.bias, differentiable=True):
        return reason
    if layer.weight.layout is not torch.strided or layer.weight.dim() != 2:
        return "the weight is not a dense matrix"
    return "autocast has another dtype than the input" if is_autocast_away(input) else ""


def unsupported_gemm_reason(layer: LinearLayer, input: Tensor, tail: Tensor | None = None) -> str:
    """Why our kernel should not compute `layer` on `input` and `tail` joined, or "".

    The kernel is correct at any size, so an M that torch.compile has made dynamic counts as large.
    Comparing it would add a guard, and each side of each threshold would need its own graph.
    """
    m, (n, k) = math.prod(input.shape[:-1]), layer.weight.shape
    has_rival = layer.scaling is None  # cuBLAS would first need a dense weight.
    if has_rival and is_static(m) and m > thresholds.SMALL_M and not _beats_cublas(m, n, k):
        return TOO_SMALL
    if input.dtype == torch.float32:
        return "it is fp32"
    if n % (2 * _VECTOR) or k % _VECTOR or input.shape[-1] % _VECTOR or layer.weight.stride(1) != 1:
        return "its weight is not [16 * n, 8 * k], or not row-major"
    if k != input.shape[-1] + (0 if tail is None else tail.shape[-1]) or (
        tail is not None
        and (
            input.shape[:-1] != tail.shape[:-1]
            or unsupported_operands_reason(input, tail, differentiable=True)
        )
    ):
        return "its input does not fit its weight"
    return str(unsupported_wgmma_reason(input.device))


def _beats_cublas(m: int, n: int, k: int) -> bool:
    short = thresholds.SHORT_K
    return fills_the_card(m, n, k) or (short.start <= k < short.stop and n >= short.start)


def fills_the_card(m: int, n: int, k: int) -> bool:
    is_tall = m >= thresholds.MIN_TALL_M and m * n >= thresholds.MIN_TALL_OUTPUTS
    return m >= thresholds.MIN_M and (is_tall or m * n * k >= thresholds.MIN_MACS)


def unsupported_inference_reason(
    layer: LinearLayer, input: Tensor, tail: Tensor | None = None
) -> str:
    """Like `unsupported_gemm_reason`, for a product that will get no gradient."""
    return unsupported_gemm_reason(layer, input, tail) or (
        NEEDS_GRADIENT if layer.is_training(input, tail) else ""
    )

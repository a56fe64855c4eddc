"""Our forward for torch's convolutions, where stock code calls them."""

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .. import thresholds
from ..dispatch import AUTOCAST, is_autocast_away, unsupported_input_reason
from ..interception import unsupported_context_reason
from ..replacement import Recognised
from ..usage import count_call
from .fused.convolutions import count_convolution
from .fused.images import contiguous
from .fused.kernel_convolution import KernelConvolution, is_torchs_convolution
from .fused.memory_format import is_in_scope, like_convolution
from .fused.plain import is_static

_CLASSES = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def _unsupported_call_reason(conv: Any, input: Any = None, *others: Any) -> str:
    """All but what `KernelConvolution` checks."""
    if type(conv) not in (nn.Conv2d, nn.Conv3d) or type(input) is not Tensor or others:
        return "it is no plain Conv2d or Conv3d on a plain tensor"
    if reason := unsupported_context_reason() or unsupported_input_reason(input):
        return reason
    if is_dynamo_compiling() and not (is_in_scope() and is_static(input.numel())):
        return "torch.compile chooses its memory format"
    if input.numel() < thresholds.MIN_LONE_CONVOLVED:
        return thresholds.TOO_SMALL
    # Reading any other weight twice might compute it twice.
    if not is_torchs_convolution(conv) or not {"weight", "bias"} <= conv._parameters.keys():
        return "other code does part of its work"
    if isinstance(conv.padding, str) or input.shape[1:2] != (conv.in_channels,):
        return "its padding is given by name, or its input has no batch"
    # torch first pads such a layer's input, in a format that depends on the device.
    if conv.padding_mode != "zeros":
        return "it does not pad with zeros"
    return AUTOCAST if is_autocast_away(input) else ""


def _convolution(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    reason = _unsupported_call_reason(module, *args, *kwargs.values())
    if not reason:
        layer, input = KernelConvolution.of(module), (*args, *kwargs.values())[0]
        reason = layer.unsupported_reason(input)
        if not reason:
            count_call(module)
            output = layer.run(input)
            return (
                output if is_in_scope() or like_convolution(module, input) else contiguous(output)
            )
    output = type(module).forward(module, *args, **kwargs)
    count_convolution(module, output, module.kernel_size, reason)
    return output


RECOGNISED = (
    Recognised("torch Conv2d", lambda module: type(module) is nn.Conv2d, _convolution),
    Recognised("torch Conv3d", lambda module: type(module) is nn.Conv3d, _convolution),
    Recognised(None, lambda module: type(module) is nn.Conv1d, _convolution),
    Recognised(None, lambda module: isinstance(module, _CLASSES), _convolution, is_pure=False),
)

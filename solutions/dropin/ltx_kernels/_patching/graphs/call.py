"""The arguments of one call of a denoiser, and the settings that a graph would bake in."""

import sys
from collections.abc import Hashable
from typing import Any

import torch

from ..arguments import Arguments, UnknownArgumentError
from . import NotCapturableError


class Call(Arguments):
    """Calls with equal keys launch the same kernels, if the model is the same."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            super().__init__(args, kwargs)
        except UnknownArgumentError as error:
            raise NotCapturableError(str(error)) from None
        self.key = self.key, _global_settings()
        devices = {tensor.device for tensor in self.tensors}
        if len(devices) != 1:
            where = " and ".join(sorted(map(str, devices))) or "no device"
            raise NotCapturableError(f"the arguments have tensors on {where}")
        (self.device,) = devices


def _global_settings() -> Hashable:
    """The switches by which torch and diffusers choose kernels."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    dispatch = sys.modules.get("diffusers.models.attention_dispatch")
    return (
        getattr(getattr(dispatch, "_AttentionBackendRegistry", None), "_active_backend", None),
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cuda.matmul.fp32_precision,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cuda.matmul.allow_fp16_accumulation,
        torch._C._get_fp32_precision_getter("cuda", "conv"),
        cudnn.enabled,
        cudnn.benchmark,
        cudnn.deterministic,
        torch.are_deterministic_algorithms_enabled(),
        torch.get_default_dtype(),
        torch.is_inference_mode_enabled(),
    )

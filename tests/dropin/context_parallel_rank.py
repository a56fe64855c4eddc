"""The two CPU ranks of test_context_parallel.py: `python THIS FOLDER`."""

import datetime
import sys
from pathlib import Path
from unittest import mock

import diffusers
import torch
from diffusers.models import attention_dispatch

from families import FAMILIES
from families.family import assert_only_our_code_ran
from ltx_kernels import patch

RANKS = 2
# Stock LTX-Video cannot share its mask out among the ranks.
_LTX = FAMILIES["ltx"]
_UNMASKED = {"ltx": _LTX.variant(lambda x: _LTX.make_inputs(x) | {"encoder_attention_mask": None})}
# A ring does not pass a mask round with the keys, so its cases have none in self-attention.
CASES = [
    *((name, "ulysses") for name in ("ltx", "wan", "wan per token", "wan image keys")),
    *((name, "ulysses") for name in ("flux", "flux2", "qwen", "qwen zero_cond_t")),
    *((name, "ring") for name in ("ltx", "wan", "flux", "flux2", "qwen one sample")),
]


def _attention_with_lse(_ctx, query, key, value, mask, *_args, **_kwargs):
    """A ring needs each part's log-sum-exp, which only diffusers' GPU backends return."""
    assert mask is None
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    scores = query @ key.mT * query.shape[-1] ** -0.5
    return (scores.softmax(-1) @ value).transpose(1, 2), scores.logsumexp(-1).transpose(1, 2)


def _parallel(family, mode):
    model = family.build()
    config = diffusers.ContextParallelConfig(**{f"{mode}_degree": RANKS})
    # diffusers puts its mesh on the machine's accelerator, and counts those.
    with (
        mock.patch("torch._C._get_accelerator", return_value=torch.device("cpu")),
        mock.patch("torch.accelerator.device_count", return_value=1),
    ):
        model.enable_parallelism(config=config)
    return model


def _run(family, model):
    """The model's output, and the number of image tokens that its first attention worked on."""
    tokens = []
    attention = next(module for module in model.modules() if hasattr(module, "processor"))
    with attention.register_forward_hook(lambda _, __, output: tokens.append(output[0].shape[-2])):
        # The result of a gather is a tensor subclass, which torch.load would refuse.
        return {"output": family.run(model) + 0, "tokens": tokens[0]}


def _outputs(family, mode):
    model = _parallel(family, mode)
    results = {"single": _run(family, family.build()), "stock": _run(family, model)}
    report = patch(model)
    results["patched"] = _run(family, model)
    assert_only_our_code_ran(family, model, report)
    return results


@torch.no_grad()
def main(rank, folder):
    torch.distributed.init_process_group(
        "gloo",
        init_method=(folder / "rendezvous").as_uri(),
        timeout=datetime.timedelta(seconds=120),
        world_size=RANKS,
        rank=rank,
    )
    results, native = {}, attention_dispatch._native_attention_forward_op
    for name, mode in CASES:
        local_attention = _attention_with_lse if mode == "ring" else native
        with mock.patch.object(attention_dispatch, "_native_attention_forward_op", local_attention):
            results[name, mode] = _outputs((FAMILIES | _UNMASKED)[name], mode)
    torch.save(results, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    # Forked, so that torch and diffusers are imported once.
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), RANKS, start_method="fork")

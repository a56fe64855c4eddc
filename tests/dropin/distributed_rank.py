"""The two CPU ranks of test_distributed.py: `python THIS FOLDER`."""

import datetime
import sys
from pathlib import Path
from unittest import mock

import diffusers
import torch
from diffusers.models import attention_dispatch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from families import FAMILIES
from families.family import assert_only_our_code_ran
from ltx_kernels import patch, quantize, register_attention_backend
from ltx_kernels._forwards import thresholds
from test_training import with_lora

RANKS = 2
MODES, WRAPPERS = ("ulysses", "ring"), ("DDP", "FSDP2", "FSDP2 with checkpoints")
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


def _parallel(family, mode, dtype=torch.float32):
    model = family.build(dtype)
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


def _on_our_attention(mode):
    """Ulysses needs only `patch`. A ring needs the log-sum-exp of our backend."""
    family = FAMILIES["flux"].with_head_of_64().with_layers(1)
    family = family.variant(family.make_inputs, num_attention_heads=RANKS)
    model = _parallel(family, mode, torch.bfloat16)
    if mode == "ring":
        model.set_attention_backend(register_attention_backend())
    report = patch(model)
    return {
        "exact": family.run(family.build()),
        "single": family.run(family.build(torch.bfloat16), torch.bfloat16),
        "patched": family.run(model, torch.bfloat16) + 0,
        "share": report.flop_shares["attention"],
    }


def _quantised():
    family = FAMILIES["flux"].with_layers(1)
    models = {
        "single": family.build(torch.bfloat16),
        "parallel": _parallel(family, "ulysses", torch.bfloat16),
    }
    assert all(quantize(model).quantized for model in models.values())
    outputs = {name: family.run(model, torch.bfloat16) + 0 for name, model in models.items()}
    return outputs | {"exact": family.run(family.build())}


def _gradients(wrapper, rank):
    """Of a LoRA step in which each rank has its own data, by whether the model is patched."""
    family, results = FAMILIES["flux"].with_layers(1), {}
    for is_patched in (False, True):
        model = trained = with_lora(family)
        if wrapper.endswith("checkpoints"):
            model.enable_gradient_checkpointing()
        report = patch(model) if is_patched else None
        if wrapper == "DDP":
            trained = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        else:
            mesh = init_device_mesh("cpu", (RANKS,))
            for part in (*model.transformer_blocks, *model.single_transformer_blocks, model):
                fully_shard(part, mesh=mesh)
        with torch.enable_grad():
            for step in range(4):  # The last is replayed from tapes.
                family.run(trained, seed=rank + step).square().sum().backward()
        found = [x.grad for x in model.parameters() if x.grad is not None]
        results[is_patched] = torch.cat(
            [(x if wrapper == "DDP" else x.full_tensor()).flatten() for x in found]
        )
    assert min(report.training_calls, report.plan_replays) > 0, report
    assert report.fallbacks == {}
    if wrapper == "FSDP2":  # Its blocks gather new weights for every call, also without a gradient.
        outputs = [family.run(model) for _ in range(3)]
        assert torch.equal(outputs[0], outputs[2])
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
    with mock.patch.object(thresholds, "MIN_UNPLANNED_ELEMENTS", 2**20):  # For the lean hooks.
        results |= {wrapper: _gradients(wrapper, rank) for wrapper in WRAPPERS}
    thresholds.MIN_QUERIES = thresholds.MIN_QUANTISED_SIDE = 0
    results["quantised"] = _quantised()
    results |= {mode: _on_our_attention(mode) for mode in MODES}
    torch.save(results, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    # Forked, so that torch and diffusers are imported once.
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), RANKS, start_method="fork")

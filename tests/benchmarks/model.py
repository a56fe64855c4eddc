"""The built-in models of `ltx_kernels.verify`, patched and stock: a forward pass, or a LoRA step.

Variables add peers that take long to compile. WORKBOOK_COMPILE_ALL=1 gives every transformer a
compiled peer. WORKBOOK_COMPILE_TUNED=1 adds SDXL's whole UNet in max-autotune, which takes minutes.
WORKBOOK_COMPILE_FP8=1 gives the quantised models torchao's, which takes two minutes for each.
WORKBOOK_PROFILE=1 prints the patched model's GPU time, kernel by kernel, after each case.
"""

import dataclasses
import functools
import os

import torch
from diffusers.models.attention_processor import AttnProcessor2_0
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor

from benchmarks.cases import Case
from benchmarks.device import DEVICE
from ltx_kernels import patch
from ltx_kernels.verify import choices, display, peers, profiling
from ltx_kernels.verify.built_in import BUILT_IN
from ltx_kernels.verify.comparison import ALLOWED_ERROR_RATIO, CALLS_BEFORE_REPLAY, compare
from ltx_kernels.verify.loading import load
from ltx_kernels.verify.subject import import_library
from ltx_kernels.verify.training import with_lora

HEADLINE = ("ltx", "flux", "qwen", "wan", "sdxl", "vae")
LAUNCH_BOUND = ("sdxl", "flux512", "sd15")  # Ours and any compiled peer also run as CUDA graphs.
HOST_BOUND = ("sana", "ddpm", "clip", "t5", "cosmos")  # Their times vary with the host's load.
TRAINED = ("ltx lora", "flux lora")  # The stock steps fit the card without checkpointing.
#: The CPU limits these steps, so they show what our Python costs in training.
TRAINED_SMALL = (
    *("sd15 lora", "sdxl lora", "cosmos lora", "sd15 checkpointed lora"),
    "flux512 own processor checkpointed lora",
)
#: Inference with a processor that we do not know in every attention module. That rules plans out.
CUSTOMISED = ("sd15 own processor", "sdxl own processor", "flux512 own processor")
#: Inference, by the scale of each adapter. Its peer "no adapter" is the patched model without them.
ADAPTED = {"flux 1 adapter": (1.0,), "flux 2 adapters": (1.0, 0.8), "flux fused adapter": (1.0,)}
LORA_RANK = 16
QUANTISED = ("ltx", "flux", "qwen", "wan", "flux 1 adapter")
#: Further families, which are held against torch.compile too.
FAMILIES = ("sd35", "ltx2", "cogvideox", "chroma", "hunyuan15", "pixart", "sana")
VIDEO_VAES = ("ltx_vae", "wan_vae", "ltx2_vae", "hunyuan_vae", "cogvideox_vae")
#: These have no fused blocks, and show what any model gains, with and without torch.compile.
UNFUSED = ("cosmos", "kandinsky5", "lumina2")
WITH_HEADS_OF_128 = ("flux", "qwen", "wan")


def load_case(name):
    subject = load(name.split()[0], torch.device(DEVICE))
    if name in ADAPTED:
        return with_adapters(subject, name)
    if "own processor" in name:
        subject = with_own_processor(subject, name)
    if name in (*TRAINED, *TRAINED_SMALL):
        has_checkpoints = "checkpointed" in name
        return with_lora(subject, LORA_RANK, autocast=torch.bfloat16, checkpointing=has_checkpoints)
    return subject


class OwnProcessor(AttnProcessor2_0):
    """As a user writes one, to look at attention or to steer it."""

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask)


class OwnFluxProcessor(FluxAttnProcessor):
    def __call__(self, attn, *args):
        return super().__call__(attn, *args)


def with_own_processor(subject, name):
    subject.model.set_attn_processor(OwnFluxProcessor() if "flux" in name else OwnProcessor())
    description = f"{subject.description}, with a user's attention processor"
    return dataclasses.replace(subject, name=name, description=description)


def with_adapters(subject, name):
    """On every Linear of the blocks. Both matrices of an adapter are random, not zero."""
    model, scales = subject.model, ADAPTED[name]
    linears = [path for path, x in model.named_modules() if type(x) is torch.nn.Linear]
    config = import_library("peft").LoraConfig(
        r=LORA_RANK,
        lora_alpha=LORA_RANK,
        target_modules=[path for path in linears if "transformer_blocks." in path],
        init_lora_weights=False,
    )
    names = [f"adapter_{index}" for index in range(len(scales))]
    torch.manual_seed(0)
    for adapter in names:
        model.add_adapter(config, adapter)
    model.set_adapters(names, list(scales))
    if "fused" in name:
        model.fuse_lora()
    model.eval().requires_grad_(False)
    description = f"{subject.description}, with {name.partition(' ')[2]} of rank {LORA_RANK}"
    return dataclasses.replace(subject, name=name, description=description)


def patched_without_adapters(subject):
    subject.model.unload_lora()
    patch(subject.model)
    return subject.run


def print_profile(subject):
    report = patch(subject.model)
    subject.run()
    print(display.profile_text(report, profiling.profile(subject.run)))


def patched_with_graphs(subject):
    report = patch(subject.model, cuda_graphs=True)
    for _ in range(CALLS_BEFORE_REPLAY + 1):
        subject.run()
    if not any(x.replays for x in report.graphs.values()):
        raise AssertionError("no CUDA graph was replayed")
    return subject.run


def choose_peers(subject):
    chosen = {}
    for_all = os.environ.get("WORKBOOK_COMPILE_ALL") == "1" and not subject.is_autoencoder
    if subject.name in (*HEADLINE, *TRAINED, *FAMILIES, *VIDEO_VAES, "sd15") or for_all:
        chosen["compile"] = peers.compiled
    if subject.name in UNFUSED:
        chosen |= {"compile": peers.compiled, "ours+compile": peers.patched_and_compiled}
    if subject.name in QUANTISED:
        chosen["int8"] = functools.partial(choices.ours, format="int8")
        if subject.name in WITH_HEADS_OF_128:
            chosen["int8+attention"] = functools.partial(chosen["int8"], attention="int8")
        if subject.name in HEADLINE and os.environ.get("WORKBOOK_COMPILE_FP8") == "1":
            chosen["fp8+compile"] = peers.torchao
    if subject.name in ADAPTED:
        chosen["no adapter"] = patched_without_adapters
    if subject.name in LAUNCH_BOUND:
        chosen["graphs"] = patched_with_graphs
    if subject.name in LAUNCH_BOUND and "compile" in chosen:
        chosen["compile+graphs"] = functools.partial(peers.compiled, cuda_graphs=True)
        if os.environ.get("WORKBOOK_COMPILE_TUNED") == "1":
            chosen["compile tuned"] = peers.compiled_and_tuned
    return chosen


def measure_model(name, faults):
    subject = load_case(name)
    rounds = 2 if name in (*HEADLINE, *ADAPTED, *VIDEO_VAES) else 1
    rounds = 3 if name in (*LAUNCH_BOUND, *HOST_BOUND) else rounds
    # Their gains are as small as the changes in a shared CPU's speed.
    rounds = 7 if name in (*TRAINED_SMALL, *CUSTOMISED) else rounds
    comparison = compare(subject, choose_peers(subject), rounds=rounds)
    print(f"{name}: {subject.description}", display.comparison_text(comparison), sep="\n")
    if os.environ.get("WORKBOOK_PROFILE") == "1":
        print_profile(subject)

    verdict, reason = comparison.judge()
    has_run_as_stock = name in (*TRAINED_SMALL, *CUSTOMISED) and not comparison.report.kernel_calls
    if verdict != "pass" and not has_run_as_stock:
        faults.append(f"{name}: {verdict}: {reason}")
    faults += [f"{name}: {peer} failed" for peer in comparison.failed_peers]
    errors = {impl: x.relative_error for impl, x in comparison.measurements.items()}
    for impl in ("ours", "graphs", "ours+compile"):
        if not errors.get(impl, 0) <= ALLOWED_ERROR_RATIO * errors["eager"]:
            faults.append(f"{name}: the error of {impl} is {errors[impl]:.3g}")

    about_ours = {
        "patch_seconds": round(comparison.patch_seconds, 3),
        "description": subject.description,
        "verdict": verdict,
    }
    for impl, measured in comparison.measurements.items():
        yield {
            "case": name,
            "impl": impl,
            "time_us": measured.time_us,
            "relative_error": float(f"{measured.relative_error:.4g}"),
            "peak_bytes": measured.peak_bytes,
            "ready_seconds": round(measured.ready_seconds, 2),
        } | (about_ours if impl in ("ours", "graphs") else {})


def measure(_build):
    faults = []
    for name in (*BUILT_IN, *ADAPTED, *CUSTOMISED, *TRAINED, *TRAINED_SMALL):
        yield Case(name, functools.partial(measure_model, name, faults))
    # Only now, so that the rows of a faulty case are written too.
    if faults:
        raise AssertionError("\n".join(faults))

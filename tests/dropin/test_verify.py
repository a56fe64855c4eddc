"""`python -m ltx_kernels.verify`: its built-in models, its loading, its verdicts and its errors."""

import contextlib
import copy
import dataclasses
import gc
import json
import math
import runpy
import sys

import diffusers
import huggingface_hub
import pytest
import torch

from families import FAMILIES
from families.family import tiny_image_vae
from families.flux import FLUX
from families.ltx import LTX
from ltx_kernels import PatchReport, patch
from ltx_kernels.verify import command, comparison, display, inputs, peers, profiling, weights
from ltx_kernels.verify.built_in import BUILT_IN
from ltx_kernels.verify.loading import load
from ltx_kernels.verify.reference import relative_error, run_in_fp32
from ltx_kernels.verify.subject import Subject
from target import DEVICE, ON_GPU
from test_attention_choice import family_of

SMALL = ("--latents", "2x4x4", "--text-tokens", "6")
# A pass needs a larger output, or the ratio of the two errors is mostly chance.
CONCLUSIVE = ("--latents", "1x16x16", "--text-tokens", "6")
META = torch.device("meta")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with a FLUX pipeline in `pipeline`, and an LTX transformer in `model`."""
    folder = tmp_path_factory.mktemp("saved")
    pipe, _ = FLUX.make_pipeline(FLUX.build(), torch.randn)
    pipe.save_pretrained(folder / "pipeline")
    LTX.build().save_pretrained(folder / "model")
    return folder


@pytest.fixture(autouse=True)
def hub(monkeypatch, saved):
    """Stands for the Hub, whose repositories are `someone/FOLDER`. Lists what was fetched."""
    fetched = []

    def download(repository, filename):
        folder = saved / repository.removeprefix("someone/")
        if not folder.is_dir():
            raise OSError("there is no such repository")
        if not (folder / filename).exists():
            raise huggingface_hub.errors.EntryNotFoundError(filename)
        fetched.append(filename)
        return str(folder / filename)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return fetched


@pytest.fixture
def verify(capsys):
    def run(*arguments):
        status = command.main([str(each) for each in arguments])
        return status, *capsys.readouterr()

    return run


def tiny_subject(family):
    model = family.build(torch.bfloat16).requires_grad_(False)
    made = inputs.make_inputs(model, inputs.Size(2, 4, 4, 6), torch.bfloat16, DEVICE)
    return Subject("tiny", "a tiny model", model, made)


@pytest.mark.parametrize(
    ("name", "shape"),
    {
        "ltx": (2, 7392, 128),
        "ltx_i2v": (2, 7392, 128),
        "flux": (1, 4096, 64),
        "flux2": (1, 4096, 128),
        "qwen": (1, 4096, 64),
        "cosmos": (1, 16, 1, 96, 170),
        "kandinsky5": (7, 64, 96, 16),  # It returns no tuple, so the first of the batch is taken.
        "wan": (1, 16, 21, 60, 104),
        "wan22": (1, 48, 31, 44, 80),
        "hunyuan": (1, 16, 5, 90, 160),
        "z_image": (2, 16, 1, 128, 128),
        "sd35": (2, 16, 128, 128),
        "ltx2": (2, 6144, 128),
        "cogvideox": (2, 13, 16, 60, 90),
        "chroma": (1, 4096, 64),
        "pixart": (2, 8, 128, 128),
        "sdxl": (2, 4, 128, 128),
        "vae": (1, 3, 1024, 1024),
        "ltx_vae": (1, 3, 49, 512, 704),
        "wan_vae": (1, 3, 9, 480, 832),
    }.items(),
)
def test_built_in_inputs_fit_at_full_size(name, shape, monkeypatch):
    # Z-Image turns autocast off for its input's device, and the meta device has none.
    monkeypatch.setattr(torch.amp, "autocast", lambda *_, **__: contextlib.nullcontext())
    output = load(name, META, layers=None if name.endswith("vae") else 1).run()
    assert (output.shape, output.dtype) == (shape, torch.bfloat16)


def test_a_built_in_model_has_real_tables_and_the_dtypes_of_a_loaded_one(tmp_path):
    small = {"num_attention_heads": 1, "ffn_dim": 32, "num_layers": 1, "text_dim": 16}
    model = weights.build_without_weights(diffusers.WanTransformer3DModel, small)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert not torch.nn.Linear(1, 1).weight.is_meta, "later models are ordinary"
    weights.fill(model, torch.bfloat16, DEVICE)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, torch_dtype=torch.bfloat16).to(DEVICE)
    torch.testing.assert_close(model.state_dict(), loaded.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(model.rope.freqs_cos, loaded.rope.freqs_cos)
    assert {x.dtype for x in model.parameters()} == {torch.bfloat16, torch.float32}


@pytest.mark.parametrize("name", ["ltx", "wan", "sd3"])
def test_the_reference_is_that_of_a_whole_fp32_copy(name):
    subject = tiny_subject(FAMILIES[name])
    before = copy.deepcopy(subject.model.state_dict())
    whole = dataclasses.replace(
        subject,
        model=torch.nn.Module.float(copy.deepcopy(subject.model)),
        inputs={
            key: x.float() if getattr(x, "dtype", None) == torch.bfloat16 else x
            for key, x in subject.inputs.items()
        },
    )
    assert relative_error(run_in_fp32(subject), whole.run()) < 1e-6
    torch.testing.assert_close(subject.model.state_dict(), before, rtol=0, atol=0)


def test_clones_share_weights_and_nothing_else():
    subject = Subject("vae", "", tiny_image_vae(), {})
    clone = subject.clone()
    pairs = zip(subject.model.parameters(), clone.model.parameters(), strict=True)
    assert all(ours.data_ptr() == theirs.data_ptr() for ours, theirs in pairs)
    patch(clone.model)
    peers._use_channels_last(clone)
    assert not clone.model.decoder.conv_in.weight.is_contiguous()
    assert subject.model.decoder.conv_in.weight.is_contiguous()
    assert not any("forward" in vars(module) for module in subject.model.modules())


def test_a_pipeline_in_a_folder_passes(verify, saved):
    status, out, _ = verify(saved / "pipeline", *CONCLUSIVE)
    assert status == 0
    for part in ("FluxTransformer2DModel", "FluxSingleTransformerBlock", "\npatched ", "\nPASS: "):
        assert part in out


def test_json_of_one_model_in_fp16_with_fewer_layers(verify, saved):
    status, out, _ = verify(saved / "model", *CONCLUSIVE, "--json", "--dtype=fp16", "--layers=1")
    result = json.loads(out)
    assert (status, result["verdict"]) == (0, "pass")
    assert result["report"]["replaced"] < len(patch(LTX.build()).replaced)
    assert [row["impl"] for row in result["rows"]] == ["eager", "ours"]
    for row in result["rows"]:
        assert 1e-5 < row["relative_error"] < 3e-3  # bf16 would be beyond that.
        assert bool(row["time_us"]) == bool(row["peak_bytes"]) == ON_GPU


@pytest.mark.parametrize("options", [["--autocast"], ["--checkpointing", "--dtype=fp16"]], ids=str)
def test_a_lora_step_compares_gradients(verify, saved, options):
    status, out, _ = verify(
        saved / "model", *CONCLUSIVE, "--layers=1", "--json", "--lora=4", *options
    )
    result = json.loads(out)
    assert (status, result["verdict"]) == (0, "pass")
    assert result["report"]["training_calls"] > 0
    assert all(1e-4 < row["relative_error"] < 0.05 for row in result["rows"])


@pytest.mark.parametrize("options", [["--autocast"], ["--lora=4", "--cuda-graphs"]], ids=str)
def test_options_that_do_not_go_together(verify, capsys, options):
    with pytest.raises(SystemExit, match="2"):
        verify("ltx", *options)
    assert f"error: {options[-1]}" in capsys.readouterr().err


def test_a_named_component_is_decoded(saved):
    subject = load(str(saved / "pipeline"), DEVICE, component="vae", latents=(1, 4, 6))
    assert subject.run().shape == (1, 3, 8, 12)


def test_of_a_hub_pipeline_only_the_denoiser_is_fetched(monkeypatch, hub):
    def from_pretrained(source, **options):
        hub.append((source, options))
        return FLUX.build(torch.bfloat16)

    monkeypatch.setattr(diffusers.FluxTransformer2DModel, "from_pretrained", from_pretrained)
    subject = load("someone/pipeline", DEVICE, variant="fp16")
    options = {"subfolder": "transformer", "torch_dtype": torch.bfloat16, "variant": "fp16"}
    assert hub == ["model_index.json", "transformer/config.json", ("someone/pipeline", options)]
    assert subject.inputs["hidden_states"].shape == (1, 4096, 16)


def test_a_wrong_patch_fails(verify, saved, monkeypatch):
    def wrong_patch(model, **options):
        model.proj_out.register_forward_hook(lambda _module, _inputs, output: output * 1.02)
        return patch(model, **options)

    monkeypatch.setattr(comparison, "patch", wrong_patch)
    status, out, _ = verify(saved / "model", *SMALL, "--layers=1")
    assert (status, "\nFAIL: " in out) == (1, True)


def test_it_is_no_pass_if_no_kernel_ran(verify, saved, monkeypatch):
    monkeypatch.setenv("LTX_KERNELS_DISABLE", "1")
    status, out, _ = verify(saved / "model", *SMALL)
    assert (status, "INCONCLUSIVE: none of our kernels ran" in out) == (3, True)


@pytest.mark.parametrize(
    ("stock", "ours", "verdict"),
    [
        (0.01, 0.0109, "pass"),
        (0.01, 0.0111, "fail"),
        (0.01, math.nan, "fail"),
        (0.9, 0.5, "inconclusive"),
        (math.nan, 0.01, "inconclusive"),
    ],
)
def test_verdicts(stock, ours, verdict, monkeypatch):
    monkeypatch.setattr(PatchReport, "kernel_calls", 1)
    measured = {
        "eager": comparison.Measurement(stock, 2**31, 3000.0),
        "ours": comparison.Measurement(ours, 2**30, 2000.0),
    }
    result = comparison.Comparison(PatchReport(), 0.1, measured, {})
    assert (
        json.loads(json.dumps(display.comparison_json(result), allow_nan=False))["verdict"]
        == verdict
    )
    assert display.comparison_text(result).splitlines()[-2].split()[2:] == ["1.00", "2.00", "1.50x"]


def test_a_peer_that_fails_leaves_the_others(monkeypatch):
    def broken(_clone):
        raise RuntimeError("no compiler")

    monkeypatch.setenv("LTX_KERNELS_DISABLE", "1")  # Spares the simulator.
    result = comparison.compare(tiny_subject(LTX), {"broken": broken, "plain": lambda x: x.run})
    assert list(result.measurements) == ["eager", "ours", "plain"]
    assert result.failed_peers == {"broken": "RuntimeError: no compiler"}


def test_timing_interleaves_and_leaves_out_the_pass_that_follows_another_variant():
    order, queued, spent = [], [], []

    def run(name, seconds):
        queued.append(seconds if order[-1:] == [name] else seconds * 0.8)
        order.append(name)

    def synchronize():
        spent.extend(queued)
        queued.clear()

    runs = {"a": lambda: run("a", 0.6), "b": lambda: run("b", 1.5)}
    times = comparison.median_times(runs, 2, synchronize, lambda: sum(spent))
    assert times == {"a": pytest.approx(0.6e6), "b": pytest.approx(1.5e6)}
    assert "".join(order) == "aaabb" * 2


def test_a_full_garbage_collection_falls_on_no_variant():
    usual, kept, generations = gc.get_threshold(), [], set()

    def run():
        kept.extend([] for _ in range(100_000))  # Enough survivors to make a full collection due.

    def note(_, info):
        generations.add(info["generation"])

    gc.collect()
    gc.set_threshold(700, 10, 10)
    gc.callbacks.append(note)
    try:
        comparison.median_times({"a": run}, 1, lambda: None, lambda: len(kept) / 1e6)
        assert gc.get_threshold() == (700, 10, 10)
    finally:
        gc.callbacks.remove(note)
        gc.set_threshold(*usual)
    assert max(generations) == 1


def test_a_swinging_clock_favours_no_place_in_the_order():
    now = [0.0]

    def run():
        now[0] += 0.02 * (1 + 0.1 * math.sin(2 * math.pi * now[0] / 0.93))

    times = comparison.median_times(dict.fromkeys("abcd", run), 1, lambda: None, lambda: now[0])
    assert max(times.values()) < 1.02 * min(times.values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fluxx"], "none of the built-in models: " + ", ".join(BUILT_IN)),
        (["someone/nothing"], "cannot be fetched from the Hub: there is no such repository"),
        (["{saved}"], "has no model_index.json or config.json"),
        (["{saved}/pipeline", "--component=unet"], "has no unet. Give --component one of: sched"),
        (["{saved}/pipeline", "--component=vae", "--layers=1"], "AutoencoderKL has none"),
        (["{saved}/pipeline", "--component=vae", "--cuda-graphs"], "is an autoencoder"),
        (["{saved}/pipeline", "--component=vae", "--lora=4"], "LoRA training is for denoisers"),
        (["{saved}/model", "--variant=fp8"], "cannot be loaded"),
        (["ltx", "--component=vae"], "ltx is built in"),
    ],
)
def test_errors_name_their_cause(verify, saved, arguments, message):
    status, _, err = verify(*(each.format(saved=saved) for each in arguments))
    assert status == 2
    assert message in err


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"_class_name": "PriorTransformer"}', "inputs cannot be made for a PriorTransformer"),
        ('{"model_type": "t5"}', "does not describe a diffusers model"),
        ("{", "config.json cannot be read"),
    ],
)
def test_unsuitable_configurations(verify, tmp_path, config, message):
    (tmp_path / "config.json").write_text(config)
    status, _, err = verify(tmp_path)
    assert (status, message in err) == (2, True)


def test_without_diffusers(verify, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    status, _, err = verify("ltx")
    assert (status, "pip install diffusers" in err) == (2, True)


def test_the_module_runs_as_a_command_and_says_that_it_needs_a_card(monkeypatch, capsys):
    monkeypatch.setattr(command, "unsupported_device_reason", lambda _device: "as in the GPU build")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["verify", "ltx"])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_module("ltx_kernels.verify", run_name="__main__")
    assert "error: a GPU is needed" in capsys.readouterr().err


def test_inputs_that_the_stock_model_rejects(verify, saved):
    LTX.variant(None, cross_attention_dim=48).build().save_pretrained(saved / "odd")
    status, _, err = verify(saved / "odd", *SMALL)
    assert (status, "the stock model does not take the inputs" in err) == (2, True)


def test_a_kernel_that_starts_early_is_not_charged_for_its_wait():
    spans = [("after a gap", 150, 170), ("first", 0, 100), ("waits for it", 10, 105)]
    times = dict(profiling.without_overlap(spans))
    assert times == {"first": 100, "waits for it": 5, "after a gap": 20}


def test_kernels_are_summed_by_name_and_by_kind():
    launches = [
        ("nvjet_tst_256x128_64x4_1x2_h_bz_coopA_bias_TNT", 3000),
        ("sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32", 1000),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", 2500),
        ("fmha_cutlassF_bf16_aligned_64x128_rf_sm80", 500),
        ("void workbook::adaln::production::(anonymous namespace)::kernel<float>()", 250),
        ("void cudnn::engines_precompiled::convertTensor_kernel<float>()", 125),
    ]
    kernels = profiling.by_name(launches * 2)
    assert [kernel.time_us for kernel in kernels] == [6000, 5000, 2000, 1000, 500, 250]
    lines = display.profile_text(PatchReport(), kernels).splitlines()
    assert [line.split(maxsplit=2) for line in lines[-5:]] == [
        ["8.00", "4", "matmul and convolution"],
        ["6.00", "4", "attention"],
        ["0.50", "2", "ours"],
        ["0.25", "2", "the rest"],
        ["14.75", "12", "in all"],
    ]


@pytest.mark.gpu
def test_the_profile_finds_our_kernels(verify, saved):
    status, out, _ = verify(saved / "model", *SMALL, "--profile", "--json")
    assert status == 0
    assert {kernel["kind"] for kernel in json.loads(out)["kernels"]} == set(profiling.KINDS)


@pytest.mark.gpu
def test_graphs_for_ours_and_for_the_compiled_peer(verify, saved):
    status, out, _ = verify(saved / "model", *CONCLUSIVE, "--compile", "--cuda-graphs", "--json")
    result = json.loads(out)
    assert (status, result["failed_peers"]) == (0, {})
    assert result["report"]["graphs"][""]["replays"] > 0
    assert [row["impl"] for row in result["rows"]] == ["eager", "ours", "compile"]
    assert all(row["relative_error"] < 0.05 for row in result["rows"])


@pytest.mark.wgmma
@pytest.mark.usefixtures("kernels_at_any_size")
def test_quantize_adds_the_8_bit_variants(verify, saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    status, output, _ = verify(saved / "model", "--quantize", "--json", *CONCLUSIVE)
    result = json.loads(output)
    errors = {row["impl"]: row["relative_error"] for row in result["rows"]}
    assert status == 0
    assert errors["ours"] < errors["int8"] < errors["fp8"] < 0.1
    assert "pip install torchao" in result["failed_peers"]["fp8+compile"]


@pytest.mark.wgmma
@pytest.mark.usefixtures("kernels_at_any_size")
def test_each_choice_of_attention_is_measured(verify, tmp_path):
    family_of("flux").build().save_pretrained(tmp_path)
    options = "--attention", "int8", "--sparsity", "0.6", "--latents", "32x32", "--text-tokens", "4"
    status, output, _ = verify(tmp_path, *options, "--layers", "1", "--json")
    result = json.loads(output)
    errors = {row["impl"]: row["relative_error"] for row in result["rows"]}
    assert (status, result["failed_peers"]) == (0, {})
    assert list(errors)[2:] == ["attention", "sparsity 0.6", "attention+sparsity 0.6"]
    assert errors["ours"] != errors["attention"] < 0.05


@pytest.mark.wgmma
def test_a_choice_that_no_call_takes_is_not_shown_as_measured(verify, saved):
    _, output, _ = verify(saved / "model", "--attention", "int8", *CONCLUSIVE)
    assert "8-bit attention failed: ValueError: no call of attention took it" in output


@pytest.mark.parametrize(("error", "verdict"), [(0.02, "pass"), (0.04, "fail"), (math.nan, "fail")])
def test_int8_must_be_closer_than_torchaos_fp8(error, verdict, monkeypatch):
    monkeypatch.setattr(PatchReport, "kernel_calls", 1)
    errors = {"eager": 0.01, "ours": 0.01, "int8": error, "fp8+compile": 0.03}
    measured = {name: comparison.Measurement(x) for name, x in errors.items()}
    assert comparison.Comparison(PatchReport(), 0, measured, {}).judge()[0] == verdict

"""`patch(cuda_graphs=True)`: with real graphs on a GPU, and with tapes in their place elsewhere."""

import copy
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import accelerate
import diffusers
import peft
import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor
from diffusers.models.transformers import transformer_ltx
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from accuracy import randomise_parameters, relative_error
from families.family import FP32_BOUND, drawing, randomised
from families.flux import FLUX
from families.ltx import LTX
from families.sdxl import SDXL
from ltx_kernels import patch, quantize, unpatch
from ltx_kernels._forwards import thresholds
from ltx_kernels._patching.block_fallback import SMALL_WITH_OTHER_CODE
from ltx_kernels._patching.graphs import NotCapturableError, installing
from ltx_kernels._patching.graphs.call import Call
from ltx_kernels._patching.graphs.replayer import MAX_GRAPHS, WARMING_UP
from ltx_kernels._patching.graphs.warm_up import WarmUpTracer
from taped_graphs import TapeRecorder
from target import DEVICE, ON_GPU
from test_block_fallback import with_own_processors
from test_customised import halved

CALLS_TO_REPLAY = 3  # One warms up, and one captures.


def _unet_inputs(draw, timestep=None):
    return {
        "sample": draw(2, 4, 8, 8),
        "timestep": torch.tensor(500.0, device=DEVICE) if timestep is None else timestep,
        "encoder_hidden_states": draw(2, 6, 16),
        "added_cond_kwargs": {"text_embeds": draw(2, 16), "time_ids": draw(2, 6)},
    }


#: Only its middle block has attention.
UNET = SDXL.variant(
    _unet_inputs,
    block_out_channels=(32, 32),
    down_block_types=("DownBlock2D",) * 2,
    up_block_types=("UpBlock2D",) * 2,
    transformer_layers_per_block=1,
    norm_num_groups=4,
)
SMALL_LTX = LTX.with_layers(1)


class Toy(nn.Module):
    """Runs `step(self, x, ...)`. By default that is its two layers."""

    def __init__(self, step=None):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.0), nn.Linear(8, 8))
        self.step = step

    def forward(self, x, *args, **kwargs):
        return self.step(self, x, *args, **kwargs) if self.step else self.layers(x)


def toy(step=None):
    model = randomised(Toy(step))
    return model, patch(model, cuda_graphs=True).graphs[""]


def rows(count=4):
    return torch.randn(count, 8, device=DEVICE)


def assert_right(model, *args, calls=1, **kwargs):
    """Against the class's forward, which goes round the graphs."""
    for _ in range(calls):
        actual = model(*args, **kwargs)
        torch.testing.assert_close(actual, type(model).forward(model, *args, **kwargs))


@pytest.fixture(autouse=True)
def _graphs(monkeypatch, request):
    if not ON_GPU:
        monkeypatch.setattr(installing, "Recorder", TapeRecorder)
        if "our_kernels" not in request.node.name:  # Simulated kernels would only cost time.
            monkeypatch.setattr("ltx_kernels._patching.patch.REPLACEMENTS", ())


@pytest.mark.parametrize("family", [UNET, SMALL_LTX], ids=["unet", "ltx"])
def test_replays_see_new_inputs_and_their_results_stay(family):
    stock, model = family.build(), family.build()
    report = patch(model, cuda_graphs=True)
    draw = drawing()
    inputs = [family.make_inputs(draw) for _ in range(4)]
    outputs = [model(**each) for each in inputs]
    for each, output in zip(inputs, outputs, strict=True):
        expected = stock(**each)
        assert type(output) is type(expected)
        assert relative_error(output.sample, expected.sample) < FP32_BOUND
    counts = report.graphs[""]
    assert (counts.captures, counts.replays, counts.uncaptured) == (1, 2, {WARMING_UP: 1})
    assert "CUDA graphs of the model: 1 captured, 2 replays" in str(report)


def test_a_pipeline_replays_its_denoiser_with_our_kernels():
    family = FLUX.with_layers(1)

    def generate(pipe, arguments):
        pipe.set_progress_bar_config(disable=True)
        options = {"num_inference_steps": 4, "output_type": "latent"}
        return pipe(**arguments, **options, generator=torch.Generator().manual_seed(0)).images

    pipe, arguments = FLUX.make_pipeline(family.build(), drawing())
    arguments |= {"height": 8, "width": 8}
    expected = generate(pipe, arguments)
    report = patch(pipe, cuda_graphs=True)
    assert relative_error(generate(pipe, arguments), expected) < FP32_BOUND
    assert list(report.graphs) == ["transformer"]
    assert (report.graphs["transformer"].replays, report.fallbacks) == (2, {}), report
    assert report.kernel_calls > 0


def test_a_controlnet_is_replayed_too():
    unet = UNET.build()
    controlnet = diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(4,))
    stock = copy.deepcopy(randomised(controlnet))
    report = patch(SimpleNamespace(unet=unet, controlnet=controlnet), cuda_graphs=True)
    for step in range(CALLS_TO_REPLAY):
        draw = drawing(seed=step)
        inputs = _unet_inputs(draw, 500 - step) | {"controlnet_cond": draw(2, 3, 8, 8)}
        found, expected = (x(**inputs, return_dict=False) for x in (controlnet, stock))
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    assert report.graphs["controlnet"].replays == 1


def test_a_unet_in_bf16_replays_our_kernels():
    plain, model = UNET.build(torch.bfloat16), UNET.build(torch.bfloat16)
    patch(plain)
    report = patch(model, cuda_graphs=True)
    draw = drawing(torch.bfloat16)
    for _ in range(CALLS_TO_REPLAY):
        inputs = UNET.make_inputs(draw)
        actual = model(**inputs).sample
    assert relative_error(actual, plain(**inputs).sample) < 0.02
    assert (report.graphs[""].replays, report.kernel_calls > 0) == (1, True), report


@pytest.mark.parametrize("form", [int, float, torch.tensor], ids=["int", "float", "cpu tensor"])
def test_a_timestep_on_the_host_needs_one_graph(form):
    stock, model = UNET.build(), UNET.build()
    counts = patch(model, cuda_graphs=True).graphs[""]
    for step, timestep in enumerate((900, 600, 300, 1)):
        inputs = UNET.inputs(timestep=form(timestep))
        positional = [inputs.pop("sample"), inputs.pop("timestep")] if form is int else []
        actual, expected = (x(*positional, **inputs).sample for x in (model, stock))
        assert relative_error(actual, expected) < FP32_BOUND, step
    assert (counts.captures, counts.replays) == (1, 2), counts


def _other_weights():
    other = UNET.build()
    randomise_parameters(other, seed=7)
    return other.state_dict()


def _add_lora(model):
    torch.manual_seed(4)
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["to_v"], init_lora_weights=False), "a")


def _swap_data(model):
    model.conv_out.weight.data = 2 * model.conv_out.weight.data


class _Doubling(AttnProcessor):
    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        return 2 * super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask)


def _follow(family, changes, replays_again=True):
    """Makes each change to a replayed model and to a stock one. Each must alter the result."""
    stock, model = family.build(), family.build()
    counts = patch(model, cuda_graphs=True).graphs[""]
    previous = None
    for number, change in enumerate([lambda _model: None, *changes]):
        change(stock)
        change(model)
        inputs, replays = family.inputs(), counts.replays
        expected = stock(**inputs).sample
        assert previous is None or relative_error(expected, previous) > 2 * FP32_BOUND
        for _ in range(CALLS_TO_REPLAY):
            assert relative_error(model(**inputs).sample, expected) < FP32_BOUND, number
        assert counts.replays > replays or (number and not replays_again), counts
        previous = expected
    return counts


def _round_trip(model):
    nn.Module.to(model, "cpu", torch.bfloat16)
    nn.Module.to(model, DEVICE, torch.float32)


@pytest.mark.parametrize(
    "change",
    [
        _round_trip,
        lambda model: model.load_state_dict(_other_weights(), assign=True),
        _swap_data,
        lambda model: setattr(model.conv_out.weight, "data", model.conv_out.weight.transpose(2, 3)),
        lambda model: setattr(model, "conv_act", nn.Tanh()),
        lambda model: model.set_attn_processor(_Doubling()),
        lambda model: setattr(model.config, "center_input_sample", True),
    ],
    ids=["moved", "assigned", "new data", "new strides", "new module", "processor", "config"],
)
def test_a_changed_model_is_captured_again(change):
    counts = _follow(UNET, [change])
    assert (counts.captures, counts.invalidations) == (2, 1)


def test_freeu():
    changes = [lambda m: m.enable_freeu(0.5, 0.5, 1.5, 1.5), lambda m: m.disable_freeu()]
    assert _follow(UNET, changes, replays_again=False).invalidations >= 1


def test_lora_loaded_rescaled_disabled_and_unloaded():
    changes = [
        _add_lora,
        lambda model: model.set_adapters("a", 0.3),
        lambda model: model.disable_lora(),
        lambda model: model.enable_lora(),
        lambda model: model.unload_lora(),
    ]
    assert _follow(SMALL_LTX, changes).invalidations == len(changes)


def test_each_lora_scale_keyword_has_its_graph():
    stock, model = SMALL_LTX.build(), SMALL_LTX.build()
    _add_lora(stock)
    _add_lora(model)
    counts = patch(model, cuda_graphs=True).graphs[""]
    for scale in (0.7, 0.3) * CALLS_TO_REPLAY:
        inputs = SMALL_LTX.inputs() | {"attention_kwargs": {"scale": scale}}
        assert relative_error(model(**inputs).sample, stock(**inputs).sample) < FP32_BOUND
    assert (counts.captures, counts.replays, counts.invalidations) == (2, 2, 0)


def test_weights_updated_in_place_need_no_new_graph():
    counts = _follow(SMALL_LTX, [lambda model: randomise_parameters(model, seed=7)])
    assert (counts.captures, counts.invalidations) == (1, 0)


def test_attention_backends():
    model = SMALL_LTX.build()
    counts = patch(model, cuda_graphs=True).graphs[""]
    expected = SMALL_LTX.run(SMALL_LTX.build())

    def count_captures():
        for _ in range(CALLS_TO_REPLAY):
            assert relative_error(SMALL_LTX.run(model), expected) < FP32_BOUND
        return counts.captures

    assert count_captures() == 1
    with sdpa_kernel(SDPBackend.MATH):
        assert count_captures() == 2
    with diffusers.attention_backend("_native_math"):
        assert count_captures() == 3
        model.set_attention_backend("_native_math")
        assert (count_captures(), counts.invalidations) == (4, 1)


def test_train_and_eval():
    model, counts = toy(lambda self, x: self.layers(x) + (1 if self.layers[1].training else 0))
    for mode in (False, True, False):
        assert_right(model.train(mode), rows(), calls=CALLS_TO_REPLAY)
    assert (counts.replays, counts.invalidations) == (3, 2)


def test_a_forward_replaced_in_its_class(monkeypatch):
    model, counts = toy()
    assert_right(model, rows(), calls=CALLS_TO_REPLAY)
    monkeypatch.setattr(nn.Dropout, "forward", lambda _self, x: -x)
    assert_right(model, rows())
    assert counts.invalidations == 1


@pytest.mark.parametrize("family", [UNET, SMALL_LTX], ids=["unet", "ltx"])
@pytest.mark.parametrize("patch_first", [True, False], ids=["patch first", "last"])
def test_a_step_cache_in_the_class_runs_on_every_call_beside_our_kernels(
    family, patch_first, monkeypatch
):
    model, calls = family.build(), []
    stock = type(model).forward

    def counting(self, *args, **kwargs):
        calls.append(0)
        return (len(calls) * stock(self, *args, **kwargs)[0],)

    expected = family.run(model)
    if patch_first:
        counts = patch(model, cuda_graphs=True).graphs[""]
        for _ in range(CALLS_TO_REPLAY):
            family.run(model)
        assert counts.replays == 1
    monkeypatch.setattr(type(model), "forward", counting)
    patch(model, cuda_graphs=not patch_first)
    for call in range(1, CALLS_TO_REPLAY + 2):
        if call > CALLS_TO_REPLAY:
            unpatch(model)
        assert relative_error(family.run(model), call * expected) < FP32_BOUND
    assert "forward" not in vars(model)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (nn.functional, "scaled_dot_product_attention"),
        (nn.functional, "linear"),
        (transformer_ltx, "apply_rotary_emb"),
        (diffusers.models.activations.GELU, "gelu"),
    ],
)
def test_a_function_that_is_replaced_after_the_capture(owner, name, monkeypatch):
    replacement = halved(getattr(owner, name))
    counts = _follow(SMALL_LTX, [lambda _model: monkeypatch.setattr(owner, name, replacement)])
    assert counts.invalidations == 1


def test_del_frees_the_weights_and_the_graphs_at_once():
    model, counts = toy()
    assert_right(model, rows(), calls=CALLS_TO_REPLAY)
    held = [*model.parameters(), *model._ltx_kernels_graphs._graphs.values()]
    held = list(map(weakref.ref, held))
    gc.disable()
    try:
        del model
        assert [each() for each in held] == [None] * 5
    finally:
        gc.enable()
    assert counts.replays == 1


def test_another_thread_works_on_while_a_graph_is_made():
    def elsewhere():
        return ((rows() @ rows(8)).cpu() + torch.rand(())).tolist()

    with ThreadPoolExecutor(1) as pool:
        model, counts = toy(lambda self, x: (pool.submit(elsewhere).result(), self.layers(x))[1])
        assert_right(model, rows(), calls=CALLS_TO_REPLAY)
    assert (counts.captures, counts.replays) == (1, 1), counts


def test_another_thread_draws_random_numbers_beside_a_model_that_does():
    """On a GPU, a capture of this model would make the other thread's draw raise an error."""

    def run(is_patched):
        with ThreadPoolExecutor(1) as pool:

            def step(self, x):
                errors_elsewhere.append(pool.submit(rows).exception())
                return self.layers(x) + torch.randn_like(x)

            model = randomised(Toy(step))
            report = patch(model, cuda_graphs=True) if is_patched else None
            torch.manual_seed(1)
            return [model(rows()) for _ in range(CALLS_TO_REPLAY + 1)], report

    errors_elsewhere = []
    (expected, _), (actual, report) = run(is_patched=False), run(is_patched=True)
    assert set(errors_elsewhere) == {None}
    torch.testing.assert_close(actual, expected)
    counts = report.graphs[""]
    assert counts.captures == 0
    assert counts.uncaptured == {WARMING_UP: 1, "the forward draws random numbers": CALLS_TO_REPLAY}


@pytest.mark.parametrize(
    "draw", [torch.randn_like, lambda x: nn.functional.dropout(x, 0.5)], ids=["noise", "dropout"]
)
def test_the_warm_up_notices_random_numbers_on_the_device(draw):
    x = torch.ones(2, device="meta")
    with WarmUpTracer(x.device) as tracer:
        output = draw(x)
    with pytest.raises(NotCapturableError, match="draws random numbers"):
        tracer.persistent_memory([x], output)


def test_old_weights_are_freed_at_once_and_never_read_again():
    model, counts = toy()
    assert_right(model, rows(), calls=CALLS_TO_REPLAY)
    memory = weakref.ref(model.layers[0].weight.untyped_storage())
    model.layers[0].weight = nn.Parameter(rows(8))
    assert memory() is None
    assert_right(model, rows())
    assert (counts.replays, counts.invalidations) == (1, 1)


def test_a_table_that_is_cached_outside_the_model():
    class Cache:  # A class is no part of a snapshot, as an lru_cache is not.
        table = None

    def step(self, x):
        if Cache.table is None:
            Cache.table = 2 * self.layers[0].bias
        return x + Cache.table

    model, counts = toy(step)
    assert_right(model, rows(), calls=CALLS_TO_REPLAY)
    Cache.table = None
    assert_right(model, rows(), calls=CALLS_TO_REPLAY)
    model.layers[0].bias.add_(1)  # A cache may notice that, and a graph must let it.
    assert_right(model, rows())
    assert (counts.replays, counts.invalidations) == (2, 2)


def test_keys_tell_apart_all_that_a_graph_bakes_in():
    x, other = rows(8), rows(8)
    variants = [
        *([value] for value in (x, x[:4], x.t(), x.half(), x[:1].expand(8, 8), [x], (x,))),
        *(
            [x, value]
            for value in (x, other, None, 0, 0.0, -0.0, False, "0", 1, {"a": 1}, {"b": 1})
        ),
        [x, {"a": [1, (2, other)]}],
        [x, {"a": [1, (3, other)]}],
    ]
    assert len({Call(tuple(args), {}).key for args in variants}) == len(variants)
    assert Call((x, {"a": float("nan")}), {}).key == Call((other, {"a": float("nan")}), {}).key


def test_nested_strided_and_expanded_arguments():
    model, counts = toy(lambda self, x, more: {"y": [self.layers(x) * more["a"][0], more["a"][1]]})
    for _ in range(4):
        assert_right(model, rows(8)[::2], more={"a": (rows(1).expand(4, 8), rows().t())})
    assert counts.replays == 2


def test_inference_mode_and_no_grad_alternate():
    model, counts = toy()
    for mode in (torch.inference_mode, torch.no_grad) * CALLS_TO_REPLAY:
        with mode():
            assert_right(model, rows())
    assert (counts.captures, counts.replays) == (2, 2)


def test_the_least_recently_used_graph_goes():
    model, counts = toy()
    for count in range(1, MAX_GRAPHS + 1):
        assert_right(model, rows(count), calls=2)
    assert_right(model, rows(1))
    assert_right(model, rows(99), calls=2)
    for count, is_kept in ((1, True), (3, True), (99, True), (2, False)):
        replays = counts.replays
        assert_right(model, rows(count))
        assert counts.replays == replays + is_kept


def test_restless_shapes_and_models_cause_few_captures():
    model, counts = toy()
    for step in range(4 * (MAX_GRAPHS + 1)):
        assert_right(model, rows(1 + step % (MAX_GRAPHS + 1)))
    assert counts.captures == 0
    for step in range(32):
        model.layers.step = step
        assert_right(model, rows())
    assert 0 < counts.captures <= 5


def _hook(model):
    return model.layers[0].register_forward_hook(lambda _module, _inputs, y: 2 * y)


def _global_hook(_model):
    return nn.modules.module.register_module_forward_hook(lambda _module, _inputs, _y: None)


@pytest.mark.parametrize(
    ("enter", "reason"),
    [
        (_hook, "layers.0 has a hook"),
        (_global_hook, "hooks on all modules"),
        (lambda _model: torch.enable_grad(), "gradients"),
        (lambda _model: torch.autocast(DEVICE.type, torch.bfloat16), "autocast"),
        (lambda _model: WarmUpTracer(DEVICE), "intercepted"),
    ],
    ids=["hook", "global hook", "gradients", "autocast", "dispatch mode"],
)
def test_runs_uncaptured_for_as_long_as_it_must(enter, reason):
    model, counts = toy()
    assert_right(model, rows(), calls=CALLS_TO_REPLAY)
    with enter(model):
        assert_right(model, rows(), calls=CALLS_TO_REPLAY)
    assert counts.replays == 1
    assert [n for why, n in counts.uncaptured.items() if reason in why] == [CALLS_TO_REPLAY]
    assert_right(model, rows(), calls=CALLS_TO_REPLAY)
    assert counts.replays > 1


@pytest.mark.parametrize("patch_first", [True, False], ids=["patch first", "last"])
@pytest.mark.parametrize(
    "enable",
    [
        lambda model: accelerate.cpu_offload(model, DEVICE),
        lambda model: model.enable_group_offload(DEVICE, offload_type="leaf_level"),
        lambda model: model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
        lambda model: model.enable_cache(diffusers.FirstBlockCacheConfig(0.2)),
    ],
    ids=["offload", "group offload", "fp8 storage", "cache"],
)
def test_the_hooks_of_diffusers_and_accelerate_keep_running(enable, patch_first):
    stock, model = LTX.build(), LTX.build()
    enable(stock)
    if not patch_first:
        enable(model)
    counts = patch(model, cuda_graphs=True).graphs[""]
    if patch_first:
        enable(model)
    for _ in range(CALLS_TO_REPLAY):
        with stock.cache_context("test"), model.cache_context("test"):
            assert relative_error(LTX.run(model), LTX.run(stock)) < FP32_BOUND
    [(reason, calls)] = counts.uncaptured.items()
    assert ("must run on every call" in reason, calls) == (True, CALLS_TO_REPLAY)


class _Quantised(torch.Tensor):
    pass


def _quantise(layer):
    layer.weight = nn.Parameter(layer.weight.as_subclass(_Quantised), requires_grad=False)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (_quantise, "has a weight of the tensor subclass _Quantised"),
        (lambda x: setattr(x, "forward", torch.neg), "has a customised or compiled forward"),
        (
            lambda x: x.register_buffer("table", torch.ones(1, device="meta")),
            "has a weight on meta",
        ),
        (
            lambda x: setattr(x, "processor", SimpleNamespace(_parallel_config=object())),
            "uses context parallelism",
        ),
        (
            lambda x: setattr(x.train(), "track_running_stats", True),
            "updates its statistics, in training mode",
        ),
    ],
)
def test_a_module_that_rules_graphs_out(change, reason):
    model, counts = toy()
    assert_right(model, rows(), calls=CALLS_TO_REPLAY)
    change(model.layers[0])
    assert_right(model, rows(), calls=CALLS_TO_REPLAY)
    assert counts.uncaptured == {WARMING_UP: 1, f"layers.0 {reason}": CALLS_TO_REPLAY}


def test_torch_compile():
    torch.compiler.reset()
    model, counts = toy()
    whole, x = torch.compile(model, backend="eager", fullgraph=True), rows()
    for _ in range(CALLS_TO_REPLAY):
        torch.testing.assert_close(whole(x), model.layers(x))
    model.layers.compile(backend="eager")
    assert_right(model, x, calls=CALLS_TO_REPLAY)
    assert counts.captures == 0
    assert counts.uncaptured == {"layers is compiled by torch.compile": CALLS_TO_REPLAY}


_KEPT = []


def _counting(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return x + 1


def _keeping(_self, x):
    _KEPT.append(x + 1)
    return x + 2


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda self, x: self.layers(x) * x.sum().item(), "waits for a value"),
        (lambda _self, x: x + 0 * x[x > -9].sum(), "waits for a value"),
        (lambda _self, x: x.mul_(1) + 1, "overwrites an argument"),
        (lambda self, x: x + self.layers[0].bias.mul_(1), "or a stored tensor"),
        (lambda _self, x: x + 0 * torch.rand(()), "draws random numbers"),
        (_counting, "changes the model's attributes"),
        (_keeping, "keeps a tensor for later"),
    ],
    ids=["synchronises", "masks", "writes input", "writes weight", "random", "counts", "keeps"],
)
def test_a_forward_that_no_graph_can_repeat_is_tried_once(step, reason):
    runs = []
    model, counts = toy(lambda self, x: runs.append(0) or step(self, x))
    assert_right(model, rows(), calls=2)
    runs.clear()
    assert_right(model, rows(), calls=3)
    assert len(runs) == 2 * 3
    assert counts.captures == 0
    assert [n for why, n in counts.uncaptured.items() if reason in why] == [4], counts
    _assert_graphs_and_random_numbers_work()


def _assert_graphs_and_random_numbers_work():
    model, counts = toy()
    assert not torch.equal(rows(), rows())
    assert_right(model, rows(), calls=CALLS_TO_REPLAY)
    assert counts.replays == 1, counts


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        ({"helper": object()}, "of type object"),
        ({"timestep": 3}, "the timestep is a Python number"),
        ({"scale": torch.ones((), device="cpu" if ON_GPU else "meta")}, "tensors on cpu and"),
    ],
    ids=["object", "number", "other device"],
)
def test_arguments_that_would_be_baked_in(extra, reason):
    model, counts = toy(lambda self, x, **_extra: self.layers(x))
    assert_right(model, rows(), **extra, calls=CALLS_TO_REPLAY)
    [(why, calls)] = counts.uncaptured.items()
    assert (reason in why, calls) == (True, CALLS_TO_REPLAY)


@pytest.mark.parametrize("use", [lambda x, host: x * host[0], lambda x, host: host.clone().to(x)])
def test_the_warm_up_notices_tensors_on_the_host(use):
    x, host = torch.ones(2, device="meta"), torch.ones(2)
    with WarmUpTracer(x.device) as tracer:
        output = use(x, host)
    with pytest.raises(NotCapturableError, match="a tensor on another device"):
        tracer.persistent_memory([x], output)


def test_the_errors_of_the_model_are_its_own():
    model, _ = toy()
    for _ in range(CALLS_TO_REPLAY):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(rows().t())


def test_copies_pickles_signature_and_unpatch():
    model, counts = toy()
    assert_right(model, rows(), calls=CALLS_TO_REPLAY)
    assert inspect.signature(model.forward) == inspect.signature(Toy().forward)

    copied = copy.deepcopy(model)
    copied.layers[0].weight.zero_()
    assert_right(copied, rows(), calls=CALLS_TO_REPLAY)
    assert counts.replays == patch(copied, cuda_graphs=True).graphs[""].replays == 1

    pickled = pickle.dumps(model)
    assert b"ltx_kernels." not in pickled
    loaded = pickle.loads(pickled)
    assert loaded.forward.__func__ is Toy.forward
    loaded_counts = patch(loaded, cuda_graphs=True).graphs[""]
    assert_right(loaded, rows(), calls=CALLS_TO_REPLAY)
    assert loaded_counts.replays == 1

    graph = weakref.ref(*model._ltx_kernels_graphs._graphs.values())
    unpatch(model)
    assert graph() is None
    assert vars(model).keys() == vars(Toy()).keys()


def test_what_cannot_be_replayed_is_in_the_report(monkeypatch):
    model = Toy()
    model.forward = lambda x: x
    assert "customised" in patch(model, cuda_graphs=True).left[""]

    class Pipeline:
        def __init__(self, **components):
            vars(self).update(components)

    assert "there is no transformer" in str(patch(Pipeline(vae=Toy()), cuda_graphs=True))
    pipe = Pipeline(transformer=Toy(), transformer_2=Toy(), vae=Toy())
    assert list(patch(pipe, cuda_graphs=True).graphs) == ["transformer", "transformer_2"]
    monkeypatch.setenv("LTX_KERNELS_DISABLE", "1")
    assert patch(Toy(), cuda_graphs=True).graphs == {}


def _reserved_bytes():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


@pytest.mark.gpu
def test_memory_is_bounded_and_unpatch_frees_it():
    scratch = 2**28
    model, counts = toy(lambda self, x: self.layers(x) + x.new_ones(scratch // 4)[-1])
    torch._C._cuda_clearCublasWorkspaces()  # Those of earlier tests, as a capture will.
    before = _reserved_bytes()
    for count in range(1, 21):
        assert_right(model, rows(count), calls=CALLS_TO_REPLAY)
        # A pool for each graph would take four times the scratch. Two pools overlap at times.
        assert scratch // 2 < _reserved_bytes() - before < 3.5 * scratch
    assert (counts.captures, counts.replays) == (20, 20)
    unpatch(model)
    assert _reserved_bytes() - before < scratch // 2


@pytest.mark.gpu
def test_replays_on_two_streams_run_one_at_a_time():
    def slow(self, x):
        y = self.layers(x)
        torch.cuda._sleep(20_000_000)
        return y + x

    model, counts = toy(slow)
    assert_right(model, rows(), calls=CALLS_TO_REPLAY)
    inputs, outputs = [rows(), rows()], []
    torch.cuda.synchronize()
    for x in inputs:
        with torch.cuda.stream(torch.cuda.Stream()):
            outputs.append(model(x))
    torch.cuda.synchronize()
    torch.testing.assert_close(outputs, [model.layers(x) + x for x in inputs])
    assert counts.replays == 3


@pytest.mark.gpu
def test_inside_a_graph_of_the_caller():
    model, counts = toy()
    x = rows()
    assert_right(model, x, calls=CALLS_TO_REPLAY)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = model(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(output, model.layers(x))
    assert counts.uncaptured["another graph is being captured"] == 1


# Last, because it is the one that could spoil the others.
@pytest.mark.gpu
def test_a_capture_that_cuda_breaks_off():
    model, counts = toy(lambda self, x: (self.layers(x), torch.cuda.synchronize())[0])
    assert_right(model, rows(), calls=CALLS_TO_REPLAY)
    assert [n for why, n in counts.uncaptured.items() if "the capture failed" in why] == [2]
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    _assert_graphs_and_random_numbers_work()


@pytest.mark.wgmma
@pytest.mark.usefixtures("kernels_at_any_size")
def test_a_quantised_model_is_replayed_and_follows_a_fused_lora():
    family, dtype = FLUX.with_layers(1), torch.bfloat16
    model, plain = family.build(dtype), family.build(dtype)
    counts = quantize(model, cuda_graphs=True).graphs[""]
    quantize(plain)
    for _ in range(2):
        replays, expected = counts.replays, family.run(plain, dtype)
        for _ in range(CALLS_TO_REPLAY):
            assert torch.equal(family.run(model, dtype), expected)
        assert counts.replays > replays
        for each in (model, plain):
            each.single_transformer_blocks[0].proj_out.weight.data += 0.05
        assert not torch.equal(family.run(plain, dtype), expected)


@pytest.mark.parametrize("family", [UNET, FLUX], ids=["unet", "flux"])
def test_blocks_that_leave_our_kernels_for_a_users_processor_are_replayed(family, monkeypatch):
    monkeypatch.setattr(thresholds, "MIN_UNPLANNED_ELEMENTS", 2**20)
    monkeypatch.setattr(thresholds, "MIN_UNPLANNED_LATENTS_PER_BLOCK", 2**20)
    model = with_own_processors(family.build())
    expected, report = family.run(model), patch(model, cuda_graphs=True)
    found = [family.run(model) for _ in range(CALLS_TO_REPLAY)][-1]
    assert report.fallbacks[SMALL_WITH_OTHER_CODE] > 0
    assert (report.graphs[""].replays, report.graphs[""].uncaptured) == (1, {WARMING_UP: 1})
    assert relative_error(found, expected) < FP32_BOUND

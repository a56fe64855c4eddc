"""A model under torch.compile. Each function changes the model that it is given."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._patching.graphs.recorder import Recorder
from .._patching.patch import patch
from .._quantising.selection import linears_of
from .subject import Subject, import_library

Run = Callable[[], Tensor]
# A UNet's resnets come in more shapes than the eight for which torch would compile one forward.
_MAX_SHAPES = 64
#: torchao would set these for the whole process, and let the fp32 reference use TF32.
_TORCHAO_TUNING = {
    "coordinate_descent_tuning": True,
    "coordinate_descent_check_all_directions": True,
}


def compiled(
    subject: Subject, *, cuda_graphs: bool = False, options: dict[str, bool] | None = None
) -> Run:
    """The strongest form that compiles quickly: the repeated blocks, or a whole decoder."""
    _use_channels_last(subject)
    for region in regions_of(subject):
        region.compile(dynamic=False, options=options)

    def run() -> Tensor:
        with torch._dynamo.config.patch(recompile_limit=_MAX_SHAPES):
            return subject.run()

    return _replayed(run, subject.device) if cuda_graphs else run


def patched_and_compiled(subject: Subject) -> Run:
    """`patch`, and then the same as `compiled`."""
    patch(subject.model)
    return compiled(subject)


def regions_of(subject: Subject) -> list[torch.nn.Module]:
    """What `compiled` compiles, each on its own."""
    model = subject.model
    if subject.is_autoencoder:
        return [model.decoder]
    # Some transformers name their blocks only as what a device map must not split.
    unsplit = [x for x in model._no_split_modules or () if x.endswith("Block")]
    names = {*(getattr(model, "_repeated_blocks", None) or unsplit), "ResnetBlock2D"}
    return [module for module in model.modules() if type(module).__name__ in names] or [model]


def compiled_and_tuned(subject: Subject) -> Run:
    """The whole denoiser in max-autotune, with torch's own CUDA graphs. It takes minutes."""
    _use_channels_last(subject)
    subject.model.compile(mode="max-autotune", dynamic=False)

    def run() -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return subject.run().clone()

    for _ in range(2):  # torch runs the model once before it captures.
        run()
    return run


def torchao(subject: Subject, *, cuda_graphs: bool = False) -> Run:
    """Row-wise FP8 for the Linears that `quantize` would take, and then torch.compile."""
    ao = import_library("torchao").quantization
    chosen = {linear for _, linear, reason in linears_of(subject.model, ()) if not reason}
    config = ao.Float8DynamicActivationFloat8WeightConfig(
        granularity=ao.PerRow(), set_inductor_config=False
    )
    ao.quantize_(subject.model, config, filter_fn=lambda module, _path: module in chosen)
    return compiled(subject, cuda_graphs=cuda_graphs, options=_TORCHAO_TUNING)


def _use_channels_last(subject: Subject) -> None:
    for module in subject.model.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d):
            module.weight.data = module.weight.data.movedim(1, -1).contiguous().movedim(-1, 1)


def _replayed(run: Run, device: torch.device) -> Run:
    """A bare graph, which pays for no check and no copy of the inputs."""
    for _ in range(2):
        run()
    graph, output = Recorder().capture(run, device)

    # The default keeps the model alive, whose memory the graph reads.
    def replay(_captured: Run = run) -> Tensor:
        graph.replay()
        return output.clone()

    return replay

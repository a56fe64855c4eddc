"""Saves a resnet's second convolution the copy by which it would replicate or reflect its edges.

The first one writes its result inside a border, which thin copies fill. The norm between the two
treats each pixel alike, so it runs over the border too, and its result is the padded tensor.
"""

from typing import NamedTuple

from torch import Tensor

from .images import can_assemble, empty_channels_last
from .kernel_convolution import KernelConvolution

_ONE_PIXEL, _NO_PIXEL = ((1, 1), (1, 1)), ((0, 0), (0, 0))


class Bordered(NamedTuple):
    #: `[N, C, T, H + 2, W + 2]`.
    whole: Tensor
    #: The convolution that pads so.
    reader: KernelConvolution

    @property
    def inside(self) -> Tensor:
        return self.whole[..., 1:-1, 1:-1]

    def fill(self) -> Tensor:
        """Returns `whole`, once its border follows from what has been written inside."""
        source = 2 if self.reader.geometry.padding_mode == "reflect" else 1
        for axis, part in ((-1, self.whole[..., 1:-1, :]), (-2, self.whole)):
            part.select(axis, 0).copy_(part.select(axis, source))
            part.select(axis, -1).copy_(part.select(axis, -1 - source))
        return self.whole

    def unpadded_reader(self) -> KernelConvolution:
        """What takes the place of `reader`, for an input that has the border."""
        old = self.reader.geometry
        new = old._replace(padding=(old.padding[0], *_NO_PIXEL), padding_mode="zeros")
        return self.reader._replace(geometry=new)


def border_between(
    first: KernelConvolution, video: Tensor, second: KernelConvolution | None
) -> Bordered | None:
    """Room for what `first` makes of `video`, if `second` would copy that."""
    if second is None or not can_assemble(video):
        return None
    frames, height, width = first.geometry.output_size(video.shape, first.weight.shape)
    geometry = second.geometry
    if (
        geometry.padding_mode == "zeros"
        or geometry.padding[1:] != _ONE_PIXEL
        or min(height, width) < 2  # torch refuses to reflect that.
    ):
        return None
    shape = video.shape[0], first.weight.shape[0], frames, height + 2, width + 2
    return Bordered(empty_channels_last(video, *shape), second)

"""A faster backward pass for wide depthwise convolutions on CPUs.

oneDNN's kernel for their weights' gradient takes at most three columns. Wider ones fall back to a
matrix product for each channel, so here their gradient is taken in strips.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional, grad

_STRIP = 3


def speed_up_depthwise(network: nn.Module) -> None:
    for layer in network.modules():
        if (
            type(layer) is nn.Conv2d
            and layer.groups == layer.in_channels == layer.out_channels
            and layer.kernel_size[1] > _STRIP
            and (layer.dilation, layer.padding_mode) == ((1, 1), "zeros")
            and isinstance(layer.padding, tuple)
        ):
            layer.__class__ = _DepthwiseConv


class _DepthwiseConv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        kind = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype
        output = _InStrips.apply(input.to(kind), self.weight.to(kind), self.stride, self.padding)
        return output if self.bias is None else output + self.bias.to(kind)[:, None, None]


class _InStrips(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pixels: Tensor, weight: Tensor, stride: Any, padding: Any) -> Tensor:
        ctx.save_for_backward(pixels, weight)
        ctx.geometry = stride, padding
        return functional.conv2d(pixels, weight, None, stride, padding, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (pixels, weight), (stride, padding) = ctx.saved_tensors, ctx.geometry
        channels, _, rows, columns = weight.shape
        strips = []
        for left in range(0, columns, _STRIP):
            width = min(_STRIP, columns - left)
            # Negative padding crops.
            sides = padding[1] - left, padding[1] - (columns - left - width), padding[0], padding[0]
            shape, seen = (channels, 1, rows, width), functional.pad(pixels, sides)
            strips.append(grad.conv2d_weight(seen, shape, upstream, stride, groups=channels))
        back = torch.ops.aten.convolution_backward(
            upstream, pixels, weight, None, stride, padding, (1, 1), False, (0, 0), channels,
            (True, False, False),
        )[0]  # fmt: skip
        return back, torch.cat(strips, dim=3), None, None

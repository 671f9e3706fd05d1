import copy

import pytest
import torch
from torch import nn

from dermray.model.runtimes.torch import arithmetic
from dermray.training.depthwise import speed_up_depthwise


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 3e-2)])
@pytest.mark.parametrize(
    ("kernel", "stride", "padding"), [(5, 1, 2), (5, 2, 2), (7, 1, 3), (5, 2, 0)]
)
def test_gradients_in_strips_are_torchs_own(kernel, stride, padding, precision, tolerance):
    torch.manual_seed(0)
    plain = nn.Conv2d(8, 8, kernel, stride, padding, groups=8)
    speed_up_depthwise(quick := copy.deepcopy(plain))
    assert type(quick) is not nn.Conv2d
    pixels = torch.randn(2, 8, 13, 12).to(memory_format=torch.channels_last).requires_grad_()

    def gradients(layer):
        with arithmetic("cpu", precision):
            loss = layer(pixels).float().square().sum()
        return torch.autograd.grad(loss, [pixels, layer.weight, layer.bias])

    for got, expected in zip(gradients(quick), gradients(plain), strict=True):
        assert (got - expected).norm() < tolerance * expected.norm()

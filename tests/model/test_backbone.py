"""One contract, over every family of network."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

import dermray
from dermray.datasets.synthetic import draw_lesion
from dermray.model.backbone import Backbone
from dermray.model.folder import Model
from dermray.model.runtimes import Backend
from dermray.model.spec import Member, ModelSpec
from dermray.model.views import standard_views
from dermray.model.weights import pack, unpack


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "side", "positions", "width"),
    [
        ("test_resnet", 64, 4, 96),
        ("test_vit", 64, 16, 64),
        ("test_convnext", 64, 4, 64),
        ("test_mambaout", 64, 4, 256),  # channels last, and a hidden layer in its head
        ("mobilenetv3_small_050", 64, 4, 1024),
        ("alexnet", 96, 4, 4096),
    ],
)
def test_both_runtimes_give_the_same_features(name, side, positions, width):
    torch.manual_seed(0)
    backbone = Backbone(name, side)
    spec, weights = pack(backbone, backbone.describe(color_constancy=False))
    model = Model(
        ModelSpec(members=(Member(backbone=spec),), views=standard_views()),
        held={spec.weights_file: weights},
    )
    view = np.asarray(draw_lesion("melanoma", 0, size=(side, side)))
    plain, compiled = (
        Backend(runtime, "cpu", "fp32").start(model, spec, 1).submit(view, spatial=True).result()
        for runtime in ("torch", "openvino")
    )
    assert (len(plain.spatial), plain.embedding.shape) == (positions, (width,))
    for expected, got in zip(plain, compiled, strict=True):
        assert np.abs(got - expected).max() < 1e-3 * np.abs(expected).max()


@pytest.mark.slow
def test_a_hub_backbone_gives_timms_own_embedding(monkeypatch):
    import timm
    from torchvision.transforms import functional

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 10**9)
    photo = draw_lesion("nevus", 0, size=(96, 96))
    prediction = dermray.load("timm:resnet18.a1_in1k@96", precision="fp32").predict(photo)
    net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    pixels = functional.normalize(
        functional.to_tensor(photo), net.default_cfg["mean"], net.default_cfg["std"]
    )
    assert prediction.embedding == pytest.approx(net(pixels[None])[0].detach().numpy(), abs=1e-3)
    assert (prediction.label, prediction.unfamiliar, prediction.views) == (None, None, 1)


@pytest.mark.slow
def test_compact_weights_hold_only_the_change_and_check_their_base():
    backbone = Backbone("resnet18.a1_in1k", 64, pretrained=True)
    changed = backbone.net.layer1[0].conv1.weight.data
    changed += 0.01 * torch.rand_like(changed)
    spec, weights = pack(backbone, backbone.describe(color_constancy=False), compact=True)
    assert len(weights) < 200_000
    restored = unpack(spec, weights).state_dict()
    for name, tensor in backbone.state_dict().items():
        assert (restored[name] - tensor).abs().max() <= 0.01 / 127

    model = Model(
        ModelSpec(members=[Member(backbone=spec)], views=[]), None, {spec.weights_file: weights}
    )
    sent = Backend("torch", "cpu", "fp32").portable(model)
    with patch("dermray.model.weights.hub_weights", side_effect=AssertionError("no hub here")):
        far_away = sent.network(spec).state_dict()
    assert all(torch.equal(far_away[name], tensor) for name, tensor in restored.items())
    with pytest.raises(dermray.UserError, match="not those that this model was trained from"):
        unpack(spec.model_copy(update={"base_sha256": "0" * 64}), weights)

"""Which networks run on OpenVINO. Falling back to torch would cost most of the speed."""

from importlib.resources import files

import pytest

from dermray.model.backbone import Backbone
from dermray.model.folder import Model, open_model
from dermray.model.runtimes import choose_backend
from dermray.model.spec import Member, ModelSpec
from dermray.model.views import standard_views
from dermray.model.weights import pack
from dermray.training.recipe import resolve_recipe

pytestmark = pytest.mark.slow
RECIPES = files("dermray.training") / "recipes"
SHIPPED = {resolve_recipe(str(recipe), {}).backbone for recipe in RECIPES.iterdir()}
STARTER = open_model("starter")


def untrained(name, side):
    backbone = Backbone(name, side)
    spec, weights = pack(backbone, backbone.describe(color_constancy=False))
    members = (Member(backbone=spec),)
    return Model(
        ModelSpec(members=members, views=standard_views()), held={spec.weights_file: weights}
    )


def test_the_starter_runs_on_openvino():
    assert choose_backend(STARTER, device="cpu").runtime == "openvino"


@pytest.mark.parametrize("name", sorted(SHIPPED - {STARTER.spec.members[0].backbone.name}))
def test_each_other_shipped_architecture_runs_on_openvino(name):
    assert choose_backend(untrained(name, 64), device="cpu").runtime == "openvino"


def test_a_network_that_cannot_be_converted_says_why_once(monkeypatch, capsys):
    forward = Backbone.forward
    model = untrained("test_resnet", 40)

    def branching_on_pixels(self, views):
        return forward(self, views if views.sum() > 0 else views + 1)

    monkeypatch.setattr(Backbone, "forward", branching_on_pixels)
    assert [choose_backend(model, device="cpu").runtime for _ in range(2)] == ["torch"] * 2
    said = capsys.readouterr().err
    assert said.count("Using torch") == said.count("Preparing") == 1
    assert "data-dependent" in said

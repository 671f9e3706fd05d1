import itertools

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps
from torch.nn.functional import interpolate

import dermray
from dermray.errors import UserError
from dermray.model.folder import Model
from dermray.model.heatmaps import accumulate, find_target
from dermray.model.overlays import heat_layer
from dermray.model.predictor import Predictor
from dermray.model.runtimes import choose_backend
from dermray.model.views import View, render
from tests.spots import BLUE, SKIN, encoded, spot_model, spotted, without_head

BLUE_AT, GREEN_AT = (0.36, 0.3), (0.66, 0.68)


def on_torch(model):
    return dermray.load(model, runtime="torch", precision="fp32")


@pytest.fixture(scope="module")
def predictor():
    return on_torch(spot_model())


def hot_spot(heat):
    """The middle of the hottest region, as shares of the width and height."""
    rows, columns = np.nonzero(heat > 0.6)
    return (columns.mean() + 0.5) / heat.shape[1], (rows.mean() + 0.5) / heat.shape[0]


@pytest.mark.parametrize("size", [(240, 180), (180, 240)])
def test_every_crop_turn_and_flip_is_undone(size):
    photo = spotted((0.43, 0.38), size=size)
    crops = [(1, 0, 0), (0.8, -1, 0.4), (0.75, 0.6, -1)]
    for crop, angle, flip in itertools.product(crops, [0, 90, 180, 270, 33], [False, True]):
        view = View(*crop, angle, flip)
        pixels = np.asarray(render(photo, view, 48), np.float32)
        blueness = (pixels[..., 2] - SKIN[2]).clip(0)
        heat, _ = accumulate([(view, blueness)], size)
        assert hot_spot(heat) == pytest.approx((0.43, 0.38), abs=0.006), view


def test_pixels_that_more_views_cover_are_no_hotter():
    flat = np.ones((4, 4), np.float32)
    heat, seen = accumulate([(View(shift_x=-1), flat), (View(), flat)], (400, 200))
    assert seen[:, :216].all()  # three quarters of 288
    assert not seen[:, 216:].any()
    assert np.array_equal(heat, seen)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_spot_is_found_where_a_viewer_shows_it(predictor, orientation):
    stored, exif = spotted(BLUE_AT), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored.info["exif"] = exif.tobytes()
    shown = ImageOps.exif_transpose(stored)
    explanation = dermray.explain(encoded(stored, "JPEG", exif=exif), predictor)
    expected = hot_spot(np.asarray(shown)[..., 0] < 100)
    assert hot_spot(explanation.heat) == pytest.approx(expected, abs=0.03)
    assert explanation.overlay().size == shown.size


@pytest.mark.parametrize(
    ("target", "name", "place"),
    [("mel", "mel", BLUE_AT), ("Nevus", "nv", GREEN_AT), ("VEIL", "veil", GREEN_AT)],
)
def test_any_diagnosis_or_tag_can_be_the_target(predictor, target, name, place):
    explanation = dermray.explain(spotted(BLUE_AT, GREEN_AT), predictor, target=target)
    assert explanation.target == name
    assert hot_spot(explanation.heat) == pytest.approx(place, abs=0.03)


def test_the_answer_is_that_of_classifying_and_is_the_default_target(predictor):
    photo, about = spotted(green=GREEN_AT), {"age": 60}
    explanation = dermray.explain(photo, predictor, about, views=3)
    assert explanation.target == "nv"
    expected = predictor.predict(photo, about, views=3).probabilities
    assert explanation.prediction.probabilities == pytest.approx(expected, abs=1e-5)


def test_a_model_of_tags_explains_its_leading_tag():
    tagger = on_torch(spot_model(classes=(), tags=("green", "blue")))
    assert dermray.explain(spotted(BLUE_AT), tagger, views=1).target == "blue"


def test_a_tag_can_be_told_from_a_diagnosis_of_the_same_name(predictor):
    spec = predictor.spec.model_copy(update={"classes": ("Cyst", "Scar"), "tags": ("Cyst",)})
    assert [find_target(spec, name) for name in ("cyst", "tag_Cyst")] == [0, 2]


def backpropagated(model, member, row, pixels):
    """Grad-CAM by the book: a backward pass from the logit to the last spatial features."""
    features, embedding = model.network(member.backbone)(torch.tensor(pixels)[None])
    [gradient] = torch.autograd.grad(embedding[0] @ torch.tensor(row), features)
    cam = (features * gradient.mean(dim=1, keepdim=True)).sum(dim=2).relu().detach()
    side = round(cam.numel() ** 0.5)
    cam = (cam - cam.min()) / (cam.max() - cam.min())
    return interpolate(cam.view(1, 1, side, side), (144, 144), mode="bilinear")[0, 0].numpy()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "runtime"),
    [
        (["test_resnet"], "torch"),
        (["test_vit"], "openvino"),
        (["alexnet"], "torch"),
        (["mobilenetv3_small_050"], "openvino"),
        (["test_vit", "test_resnet"], "torch"),
    ],
)
def test_maps_equal_those_of_a_backward_pass(names, runtime):
    pytest.importorskip(runtime)
    model = spot_model(*names)
    views = (View(), View(angle=90.0, flip=True))
    model = Model(model.spec.model_copy(update={"views": views}), held=model.held)
    backend = choose_backend(model, runtime, "fp32")
    predictor = Predictor(backend.portable(model), backend)
    photo = spotted(BLUE_AT, GREEN_AT, (128, 128))
    expected = 0
    for member, head in zip(model.spec.members, predictor.heads, strict=True):
        for turn in (np.asarray, lambda a: np.rot90(a)[:, ::-1].copy()):  # each undoes itself
            expected += turn(backpropagated(model, member, head.image_weight[0], turn(photo)))
    heat = dermray.explain(photo, predictor, target="mel", views=2).heat
    np.testing.assert_allclose(heat, expected / expected.max(), atol=5e-3)


def test_the_overlay_marks_heat_and_unseen_edges_and_leaves_the_rest(predictor):
    overlay = dermray.explain(spotted((0.5, 0.5)), predictor, views=1).overlay()
    assert np.asarray(overlay)[82:98, 112:128, 0].max() > BLUE[0] + 100
    assert overlay.getpixel((60, 160)) == SKIN
    assert sum(overlay.getpixel((5, 90))) < 0.8 * sum(SKIN)


def test_evidence_that_is_spread_everywhere_does_not_hide_the_photo():
    heat = np.full((4, 4), 0.8)
    heat[1, 2] = 1
    opacity = np.asarray(heat_layer(heat, heat > 0).convert("RGBA"))[..., 3]
    assert np.argwhere(opacity).tolist() == [[1, 2]]


@pytest.mark.parametrize("size", [(1, 1), (65_535, 3)])
def test_a_photo_of_any_shape_is_explained(predictor, size, tmp_path):
    photo = Image.new("RGB", size)
    explanation = dermray.explain(photo, predictor, views=2, out=tmp_path / "map.jpg")
    assert np.isfinite(explanation.heat).all()
    assert (tmp_path / "map.jpg").read_bytes().startswith(b"\xff\xd8")


def test_mistakes_are_named_and_no_file_of_the_user_is_overwritten(predictor, tmp_path):
    photo = tmp_path / "photo.png"
    spotted(BLUE_AT).save(photo)
    for model, options, message in [
        (predictor, {"target": "Melanomma"}, "Did you mean 'Melanoma'"),
        (predictor, {"out": tmp_path / "map.pdf"}, "must end in .png or .jpg"),
        (predictor, {"out": photo}, "dermray did not write it"),
        (without_head(predictor.model), {}, "only embeddings"),
    ]:
        with pytest.raises(UserError, match=message):
            dermray.explain(photo, model, **options)
    assert photo.read_bytes() == encoded(spotted(BLUE_AT))

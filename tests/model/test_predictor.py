import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image

import dermray
from dermray.datasets.synthetic import KINDS, draw_lesion
from dermray.model.folder import open_model
from dermray.model.novelty import unit_length
from dermray.model.predictor import Predictor
from dermray.model.runtimes import Backend
from dermray.model.spec import StoppingRule
from dermray.model.views import View
from tests.model.reference import Reference


@pytest.fixture(scope="module")
def predictor(tiny_model):
    return dermray.load(tiny_model, precision="fp32")


@pytest.fixture(scope="module")
def photos(lesions):
    return sorted((lesions / "images").iterdir())[:12]


def probabilities(prediction):
    return np.array(list(prediction.probabilities.values()))


def cosine(first, second):
    return unit_length(first) @ unit_length(second)


def test_new_lesions_get_their_diagnosis(predictor):
    predictions = predictor.predict([draw_lesion(kind, 999) for kind in KINDS])
    assert [prediction.label for prediction in predictions] == list(KINDS)
    assert "red" in predictions[-1].tags


@pytest.mark.parametrize("runtime", ["openvino", "torch"])
def test_the_fast_path_agrees_with_the_papers_steps(tiny_model, photos, runtime):
    predictor, reference = (
        dermray.load(tiny_model, runtime=runtime, precision="fp32"),
        Reference(tiny_model),
    )
    for photo in photos[:6]:
        expected, embedding = reference.predict(photo, 60, "female", "posterior torso")
        got = predictor.predict(photo, {"age": "60", "sex": "F", "site": "back"}, views=10)
        assert probabilities(got) == pytest.approx(expected, abs=0.01)
        assert cosine(got.embedding, embedding) > 0.999


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_cpus_answers(tiny_model, photos):
    on_gpu = dermray.load(tiny_model)
    on_cpu = dermray.load(tiny_model, runtime="openvino", precision="fp32")
    assert on_gpu.backend.device == "cuda"
    for got, expected in zip(on_gpu.predict(photos), on_cpu.predict(photos), strict=True):
        assert probabilities(got) == pytest.approx(probabilities(expected), abs=0.01)


def test_views_made_on_the_device_give_the_same_answers(tiny_model, photos):
    predictor = Predictor(open_model(tiny_model), Backend("torch", "cpu", "fp32"))
    images = [photos[0], draw_lesion("nevus", 0, size=(140, 90)), photos[5]]
    alone = [predictor.predict(image, views=10) for image in images]
    predictor.runtimes[0].renders_on_device = True
    with patch("dermray.model.runtimes.requests.render", side_effect=AssertionError("Pillow")):
        together = predictor.predict(images, views=10)
    for got, expected in zip(together, alone, strict=True):
        assert probabilities(got) == pytest.approx(probabilities(expected), abs=1e-3)
        assert cosine(got.embedding, expected.embedding) > 0.99999


def test_an_oblique_view_is_left_to_pillow(tiny_model):
    [runtime] = Predictor(open_model(tiny_model), Backend("torch", "cpu", "fp32")).runtimes
    picture, views = draw_lesion("melanoma", 0), [View(angle=33)]
    expected = runtime.viewer(picture)(views)[0].result().embedding
    runtime.renders_on_device = True
    assert np.array_equal(runtime.viewer(picture)(views)[0].result().embedding, expected)


def test_more_views_than_a_batch_holds_are_all_answered(tiny_model):
    [runtime] = Predictor(open_model(tiny_model), Backend("torch", "cpu", "fp32")).runtimes
    futures = runtime.viewer(draw_lesion("nevus", 0))([View()] * (2 * runtime.capacity + 1))
    assert all(future.result(timeout=60).embedding.any() for future in futures)


def test_an_answer_does_not_depend_on_company_or_the_form_of_the_input(predictor, photos):
    together = predictor.predict(photos[::-1])[-1]
    picture = Image.open(photos[0])
    for form in (photos[0], str(photos[0]), photos[0].read_bytes(), picture, np.asarray(picture)):
        assert predictor.predict(form).probabilities == together.probabilities


def test_metadata_and_views_move_the_answer_but_not_the_embedding(predictor, photos):
    plain = predictor.predict(photos[0], views=1)
    for other in (predictor.predict(photos[0], {"age": 80}, views=1), predictor.predict(photos[0])):
        assert other.probabilities != plain.probabilities
        assert np.array_equal(other.embedding, plain.embedding)


def test_one_photo_at_three_resolutions_gets_one_answer(predictor):
    large = draw_lesion("melanoma", 500, size=(1600, 1200))
    first, *others = predictor.predict([large, large.reduce(2), large.reduce(5)])
    for other in others:
        assert probabilities(other) == pytest.approx(probabilities(first), abs=0.01)
        assert cosine(other.embedding, first.embedding) > 0.999


def test_noise_is_unfamiliar_and_training_photos_are_not(predictor, photos):
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    assert predictor.predict(noise).unfamiliar
    assert sum(prediction.unfamiliar for prediction in predictor.predict(photos)) <= 2


def test_auto_gives_the_answer_of_the_views_that_it_spent(tiny_model, photos):
    model = open_model(tiny_model)
    assert dermray.load(model).predict(photos[0]).views == 10  # too few images to fit a rule
    rule = StoppingRule(label_margin=8, tag_margin=0)
    adaptive = dermray.load(replace(model, spec=model.spec.model_copy(update={"stopping": rule})))
    predictions = adaptive.predict(photos)
    assert min(prediction.views for prediction in predictions) < 10
    for photo, prediction in zip(photos, predictions, strict=True):
        assert adaptive.predict(photo).views == prediction.views
        assert (
            adaptive.predict(photo, views=prediction.views).probabilities
            == prediction.probabilities
        )


@pytest.mark.parametrize(("needed", "rounds"), [(1, [2]), (2, [2]), (3, [2, 2]), (4, [2, 2])])
def test_a_lone_photo_leaves_no_later_view_running(tiny_model, photos, needed, rounds):
    model = open_model(tiny_model)
    rule = StoppingRule(label_margin=1, tag_margin=0)
    model = replace(model, spec=model.spec.model_copy(update={"stopping": rule}))
    predictor, asked = Predictor(model, Backend("torch", "cpu", "fp32")), []
    [runtime] = predictor.runtimes
    viewer, runtime.capacity = runtime.viewer(draw_lesion("nevus", 0)), 2
    runtime.viewer = lambda *_: lambda views: asked.append(len(views)) or viewer(views)
    with patch("dermray.model.predictor.is_settled", lambda _, views, __: views == needed):
        assert predictor.predict(photos[0]).views == needed
    assert asked == rounds


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p, photos: p.predict(photos[0], views=65), "from 1 to 64"),
        (lambda p, photos: p.predict(photos[0], {"dx": "mel"}), "but not .'dx'"),
        (lambda p, photos: p.predict(photos, [{}]), "12 images but 1 metadata"),
        (lambda p, photos: p.predict("absent.jpg"), "absent.jpg does not exist"),
        (lambda p, photos: p.predict([photos[0], __file__]), "test_predictor.py: "),
        (lambda p, photos: p.predict(photos[0].parent), "Is a directory"),
        (lambda p, photos: p.predict(np.zeros((8, 8, 3))), "uint8"),
    ],
)
def test_a_mistake_is_named(predictor, photos, call, message):
    with pytest.raises(dermray.UserError, match=message):
        call(predictor, photos)


@pytest.mark.slow
def test_cpu_inference_imports_neither_torch_nor_ray(predictor, tiny_model, photos):
    script = (
        "import sys, dermray, dermray.shards\n"
        "dermray.load(sys.argv[1], runtime='openvino').predict(sys.argv[2])\n"
        "print({'torch', 'ray'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, tiny_model, photos[0]]
    assert subprocess.check_output(command, text=True).strip() == "set()"

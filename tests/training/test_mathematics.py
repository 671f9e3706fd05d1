"""Sampling, losses, schedules, calibration and metadata dropout, on arrays."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

from dermray.model.metadata import MetadataEncoding
from dermray.model.views import WHOLE_PHOTO, View
from dermray.training.data.augmentation import distort, draw_distortion
from dermray.training.data.metadata import MetadataDropout, telling_blanks
from dermray.training.data.sampling import class_shares, draw_epoch, sampling_weights
from dermray.training.finishing.calibration import fit_calibration
from dermray.training.losses import diagnosis_loss, focus_loss, partial_loss
from dermray.training.optimization import rate_factor
from dermray.training.recipe import Recipe
from dermray.vocabulary.patient import Patient

CENTRE = View()


def test_each_lesion_weighs_the_same_and_only_training_images_are_drawn():
    examples = SimpleNamespace(
        splits=np.array(["train"] * 5 + ["test"]),
        lesions=np.array([0, 0, 0, 1, -1, 2]),
        labels=np.zeros(6, int),
        classes=("a",),
        photo_types=np.full(6, ""),
    )
    weights = sampling_weights(examples, Recipe(balance="loss"))
    assert np.bincount(draw_epoch(weights, 90, 0, 0), minlength=6).tolist() == [
        10,
        10,
        10,
        30,
        30,
        0,
    ]


@pytest.mark.parametrize("balance", ["loss", "logits"])
def test_balancing_learns_equally_likely_classes_from_unequal_draws(balance):
    labels, logits = torch.tensor([0] * 9 + [1]), torch.zeros(2, requires_grad=True)
    shares = torch.tensor([0.9, 0.1])
    diagnosis_loss(logits.expand(10, 2), labels, shares, Recipe(balance=balance)).sum().backward()
    assert logits.grad.tolist() == pytest.approx([0, 0], abs=1e-6)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("cross-entropy", -np.log(0.8)),
        ("focal", -np.log(0.8) * 0.2**1.5),
        ("label-smoothing", -0.95 * np.log(0.8) - 0.05 * np.log(0.2)),
    ],
)
def test_each_loss_has_its_textbook_value(loss, expected):
    logits, recipe = torch.tensor([[0.8, 0.2]]).log(), Recipe(loss=loss, balance="none")
    assert diagnosis_loss(logits, torch.tensor([0]), torch.ones(2), recipe) == pytest.approx(
        expected, 1e-5
    )


def test_one_cycle_is_torchs():
    optimizer = torch.optim.SGD([torch.zeros(1)], momentum=0.9)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, total_steps=1000)
    for step in range(1000):
        assert rate_factor("one-cycle", step / 999) == pytest.approx(
            schedule.get_last_lr()[0], abs=0.005
        )
        optimizer.step()
        schedule.step()


def test_calibration_undoes_overconfidence_and_the_training_prior():
    random, prior = np.random.default_rng(0), np.array([0.8, 0.15, 0.05])
    labels = random.choice(3, 20_000, p=prior)
    evidence = np.eye(3)[labels] + random.normal(size=(20_000, 3))  # exactly the log likelihood
    logits = 3 * (evidence + np.log(prior))
    fitted, _ = fit_calibration(logits[:, None], labels, prior * 1e4, "uniform")
    assert fitted.temperature == pytest.approx(3, rel=0.05)
    assert fitted.bias == pytest.approx(np.log(prior).mean() - np.log(prior), abs=0.1)


def test_a_blank_that_gives_the_label_away_is_hidden_from_the_network():
    labels = np.arange(400) % 2
    patients = [
        Patient(50.0 + row % 7, "male" if label else None) for row, label in enumerate(labels)
    ]
    examples = SimpleNamespace(rows=lambda _: np.arange(400), labels=labels, patients=patients)
    encoding = MetadataEncoding(fields=("age", "sex"))
    assert telling_blanks(examples, encoding) == ["sex"]
    dropout, random = MetadataDropout.of(examples, encoding), np.random.default_rng(0)
    blank = np.array([[dropout(p, random).sex is None for p in patients] for _ in range(20)])
    assert blank[:, labels == 0].mean() == pytest.approx(blank[:, labels == 1].mean(), abs=0.03)


def distorted(picture, recipe, view=CENTRE, size=(16, 16), seed=0):
    drawn = draw_distortion(picture, view, size, recipe, np.random.default_rng(seed))
    changes = tuple(torch.tensor(part)[None] for part in drawn)
    return distort(torch.tensor(np.asarray(picture))[None], changes, recipe, seed)[0][0].numpy()


def test_a_dark_border_is_a_circle_in_the_photo_whatever_the_view():
    recipe = Recipe(brightness=0, contrast=0, dark_border=0.999)
    white = Image.new("RGB", (200, 200), "white")
    lit = distorted(white, recipe, View(WHOLE_PHOTO), (800, 400), seed=3)[..., 0] > 127
    assert not lit[:, [0, -1]].any()
    assert lit.sum(axis=0).max() == pytest.approx(2 * lit.sum(axis=1).max(), rel=0.03)


def test_blur_is_gaussian():
    recipe = Recipe(brightness=0, contrast=0, blur=3)
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    drawn = draw_distortion(
        Image.fromarray(pixels), CENTRE, (32, 32), recipe, np.random.default_rng(0)
    )
    changes = tuple(torch.tensor(part)[None] for part in drawn._replace(blur=np.float32(1.5)))
    blurred = distort(torch.tensor(pixels)[None], changes, recipe, 0)[0][0].numpy()
    expected = gaussian_filter(pixels.astype(float), 1.5, mode="mirror", axes=(0, 1))
    assert np.abs(blurred - expected).max() < 0.6


def test_a_partial_label_costs_only_the_probability_outside_its_classes():
    logits, candidates = torch.tensor([[0.5, 0.3, 0.2]]).log(), torch.tensor([[True, False, True]])
    loss = partial_loss(logits, candidates, torch.ones(3), Recipe())
    assert loss.item() == pytest.approx(-np.log(0.7))


def test_each_collection_has_its_own_class_shares():
    labels = np.array([0] * 9 + [1] + [0] + [1] * 9)
    examples = SimpleNamespace(
        labels=labels,
        classes=("a", "b"),
        candidates=np.eye(2, dtype=bool)[labels],
        collections=np.repeat(["north", "south"], 10),
    )
    shares = class_shares(examples, np.ones(20))
    assert shares[[0, -1], 0] == pytest.approx([0.95 / 1.1, 0.15 / 1.1])


def test_evidence_that_all_classes_share_does_not_count_as_focus():
    on_lesion = torch.tensor([[1.0, 0, 0, 0]])
    spread = torch.tensor([[[5.0, -5]] * 4])
    assert focus_loss(spread, on_lesion).item() == pytest.approx(0.75)
    assert focus_loss(spread + 99 * on_lesion[..., None], on_lesion).item() == pytest.approx(0.75)
    assert focus_loss(spread * on_lesion[..., None], on_lesion).item() < 0.05


def test_hue_and_saturation_change_colours_but_leave_grey_alone():
    picture = Image.new("RGB", (16, 16), (120, 120, 120))
    picture.putpixel((0, 0), (180, 90, 60))
    recipe = Recipe(brightness=0, contrast=0, saturation=0.5, hue=0.3)
    pixels = distorted(picture, recipe, seed=1)
    assert pixels[1, 1].tolist() == [120, 120, 120]
    assert np.abs(pixels[0, 0] - [180, 90, 60]).max() > 20

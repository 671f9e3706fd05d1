import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import normalize, pil_to_tensor, to_tensor

import dermray
from dermray import ImageError
from dermray.images.tensors import tensor_pixels

PIXELS = np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8)
PICTURE = Image.fromarray(PIXELS)


@pytest.mark.parametrize(
    "tensor",
    [
        pil_to_tensor(PICTURE),
        torch.tensor(PIXELS),
        to_tensor(PICTURE).requires_grad_(),
        to_tensor(PICTURE).half(),
        torch.tensor(PIXELS / 255),
    ],
)
def test_each_layout_and_range_gives_the_photos_pixels(tensor):
    before = tensor.clone()
    assert np.array_equal(tensor_pixels(tensor), PIXELS)
    assert torch.equal(tensor, before)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.zeros(3, 40, 3), "shape must be either"),
        (torch.zeros(4, 40, 50), "shape must be either"),
        (torch.zeros(40, 50), "shape must be either"),
        (pil_to_tensor(PICTURE).float(), "between 0 and 1, not 0 and 255"),
        (normalize(to_tensor(PICTURE), [0.5] * 3, [0.2] * 3), "Leave out any normalisation"),
        (torch.full((3, 40, 50), torch.nan), "not nan"),
        (pil_to_tensor(PICTURE).long(), "uint8 or floats"),
    ],
)
def test_an_ambiguous_tensor_is_refused(tensor, message):
    with pytest.raises(ImageError, match=message):
        tensor_pixels(tensor)


def test_predict_takes_one_tensor_or_a_batch(tiny_model):
    model, pictures = dermray.load(tiny_model, runtime="torch"), [PICTURE, PICTURE.rotate(180)]
    expected = [model.predict(picture, views=1).embedding for picture in pictures]
    batch = torch.stack([to_tensor(picture) for picture in pictures])
    assert np.array_equal(model.predict(batch[0], views=1).embedding, expected[0])
    found = [answer.embedding for answer in model.predict(batch, views=1)]
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_predictor_does_not_import_torch_to_look_for_tensors():
    code = (
        "import sys, dermray.model.predictor as p; "
        "assert not p.is_tensor('a.jpg') and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)

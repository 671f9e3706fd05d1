"""Runs the model.onnx beside this file on a photo, with only onnxruntime, numpy and pillow.

    python example.py photo.jpg --age 60 --sex female --site face

This is for research, and is not a medical device.
"""

import argparse
import io
import json
import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps

Json = dict[str, Any]
Size = tuple[int, int]


@cache
def load() -> tuple[Any, Json]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # which must come before the import
    import onnxruntime

    folder = Path(__file__).parent
    settings = json.loads((folder / "settings.json").read_text("utf-8"))
    return onnxruntime.InferenceSession(folder / "model.onnx"), settings


def read(path: str, side: int) -> tuple[Image.Image, Size]:
    """The upright sRGB photo, shrunk by a whole factor to `side` or more, and its full size."""
    with Image.open(path) as file:
        if file.mode != "RGB":
            raise ValueError(f"{path} has the mode {file.mode}. Give an 8-bit RGB photo.")
        size = file.size[::-1] if file.getexif().get(0x0112, 1) in (5, 6, 7, 8) else file.size
        if file.format in ("JPEG", "MPO"):
            file.draft(None, (side, side))
        photo = ImageOps.exif_transpose(file.reduce(max(1, min(file.size) // side)))
    if profile := photo.info.get("icc_profile"):  # a phone's is often Display P3
        srgb = ImageCms.createProfile("sRGB")
        ImageCms.profileToProfile(photo, io.BytesIO(profile), srgb, inPlace=True)
    return photo, size


def shades_of_gray(photo: Image.Image) -> tuple[Image.Image, np.ndarray]:
    """The photo under a white light, and the gain of each colour."""
    levels = np.arange(256.0)
    light = (np.reshape(photo.histogram(), (3, 256)) @ levels**6) ** (1 / 6)
    white = np.linalg.norm(light) / np.sqrt(3)
    gains = white / np.maximum(light, white / 4) if white else np.ones(3)
    table = np.outer(gains, levels).round().clip(0, 255).astype(int)
    return photo.point(table.ravel().tolist()), gains


def render(photo: Image.Image, view: Json, pixels: int) -> np.ndarray:
    """Crop, resize, turn and mirror. Above a scale of 1, the crop is squeezed into the square."""
    width, height = photo.size
    across, down = (min(view["scale"] * min(photo.size), side) for side in photo.size)
    left = (width - across) * (1 + view["shift_x"]) / 2
    top = (height - down) * (1 + view["shift_y"]) / 2
    box = left, top, min(left + across, width), min(top + down, height)
    square = photo.resize((pixels, pixels), Image.Resampling.BICUBIC, box).rotate(view["angle"])
    return np.asarray(ImageOps.mirror(square) if view["flip"] else square)


def encode_patient(
    settings: Json, member: Json, age: float | None, sex: str | None, site: str | None
) -> list[float]:
    """What is not known, or is of no use to the model, is zero."""
    if sex not in (None, "male", "female"):
        raise ValueError(f"The sex is male or female, not {sex!r}.")
    if site not in (None, *settings["sites"]):
        raise ValueError(f"The site is one of {', '.join(settings['sites'])}, not {site!r}.")
    if age is not None and not 0 <= age <= 120:
        raise ValueError(f"The age is from 0 to 120 years, not {age}.")
    ages = [0] * len(settings["age_thresholds"])
    if age is not None and "age" in member["fields"]:
        ages = [1 if age >= threshold else -1 for threshold in settings["age_thresholds"]]
    sign = {"male": 1, "female": -1, None: 0}[sex] if "sex" in member["fields"] else 0
    regions = settings["sites"].get(site, [])  # the site, then each broader one
    known = next((region for region in regions if region in member["sites"]), None)
    return [*ages, sign, *(name == known for name in member["sites"])]


def encode_view(member: Json, view: Json, size: Size, gains: np.ndarray) -> list[float]:
    """How the view was made, with each number scaled from its range in training to -1..1."""
    values = [*np.log2(size), *gains, view["scale"], view["shift_x"], view["shift_y"]]
    return [
        np.clip(2 * (value - low) / (high - low) - 1, -1, 1) if high > low else 0
        for value, (low, high) in zip(values, member["ranges"], strict=False)
    ]


def predict(
    path: str,
    age: float | None = None,
    sex: str | None = None,
    site: str | None = None,
    views: int = 10,
) -> Json:
    """The mean over the first `views` views, of ten at most."""
    session, settings = load()
    original, size = read(path, settings["decoding_side"])
    chosen, inputs = settings["views"][:views], {}
    for member in settings["members"]:
        names, patient = member["inputs"], encode_patient(settings, member, age, sex, site)
        photo, gains = original, np.ones(3)
        if member["color_constancy"]:
            photo, gains = shades_of_gray(original)
        inputs[names["views"]] = np.stack([render(photo, v, member["image_size"]) for v in chosen])
        if "metadata" in names:
            rows = [patient + encode_view(member, view, size, gains) for view in chosen]
            inputs[names["metadata"]] = np.array(rows, np.float32)
    names = [output.name for output in session.get_outputs()]
    outputs = dict(zip(names, session.run(names, inputs), strict=True))

    answer: Json = {"embedding": outputs["embedding"][0].tolist()}
    if classes := settings["classes"]:
        means = dict(zip(classes, outputs["probabilities"].mean(axis=0).tolist(), strict=True))
        answer |= {"label": max(classes, key=means.__getitem__), "probabilities": means}
        if (malignant := settings["malignant_classes"]) is not None:
            answer["malignancy"] = sum(means[name] for name in malignant)
    if tags := settings["tags"]:
        confidences, rule = outputs["tag_confidences"].mean(axis=0), settings["tag_threshold"]
        is_on = confidences > confidences @ rule["weights"] + np.array(rule["offsets"])
        answer["tags"] = [tags[i] for i in np.argsort(-confidences) if is_on[i]]
        answer["tag_confidences"] = dict(zip(tags, confidences.tolist(), strict=True))
    return answer


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("path")
    parser.add_argument("--age", type=float)
    parser.add_argument("--sex")
    parser.add_argument("--site")
    parser.add_argument("--views", type=int, choices=range(1, 11), default=10)
    print(json.dumps(predict(**vars(parser.parse_args()))))

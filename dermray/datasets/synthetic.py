"""Drawn lesions for the demo and the tests. They have no medical meaning."""

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image


class _Kind(NamedTuple):
    colour: tuple[int, int, int]
    raggedness: float
    mottling: float
    mean_age: int


KINDS = {
    "nevus": _Kind((150, 100, 60), 0.03, 0.05, 35),
    "melanoma": _Kind((45, 35, 50), 0.13, 0.35, 62),
    "vascular lesion": _Kind((185, 35, 70), 0.05, 0.1, 48),
}
_SITES = ("back", "face", "upper extremity", "lower extremity")


def draw_lesion(
    kind: str, lesion: int, shot: int = 0, size: tuple[int, int] = (256, 192), scaly: bool = False
) -> Image.Image:
    """One photo. Shots of a lesion share its shape and colour, and differ in framing and light."""
    appearance = KINDS[kind]
    fixed = np.random.default_rng([list(KINDS).index(kind), lesion])
    framing = np.random.default_rng([lesion, shot, 1])
    width, height = size
    rows, columns = np.mgrid[:height, :width]
    points = (columns - width / 2 + 1j * (rows - height / 2)) / min(size)
    points = (points - complex(*framing.uniform(-0.07, 0.07, 2))) * np.exp(
        2j * np.pi * framing.random()
    )

    def waves(frequency: float) -> np.ndarray:
        directions = frequency * np.exp(2j * np.pi * fixed.random(4))
        return sum(np.sin((points * d).real + fixed.uniform(0, 7)) for d in directions) / 2  # type: ignore[return-value]

    radius = fixed.uniform(0.2, 0.32) * (1 + appearance.raggedness * waves(22))
    inside = np.clip((radius - np.abs(points)) / 0.03 + 0.5, 0, 1)[..., None]
    skin = np.array([226, 182, 160]) * fixed.uniform(0.85, 1.05) + 3 * waves(14)[..., None]
    colour = appearance.colour + fixed.normal(0, 7, 3)
    spot = colour * (1 + appearance.mottling * waves(40)[..., None])
    if scaly:
        spot = np.where(waves(55)[..., None] > 0.5, 240, spot)
    grain = 6 * waves(400)[..., None]  # without it, the picture would count as blurred
    pixels = (skin + inside * (spot - skin) + grain) * framing.uniform(0.94, 1.04)
    return Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8))


def write_lesions(folder: Path, lesions: int, first: int = 0) -> None:
    """`images/` with two shots of each lesion, and `labels.csv` with all about them."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    rows = []
    for lesion in range(first, first + lesions):
        random = np.random.default_rng(lesion)
        kind, scaly = list(KINDS)[lesion % len(KINDS)], lesion % 2 == 0
        record = {
            "lesion_id": f"lesion_{lesion:04}",
            "patient_id": f"patient_{lesion:04}",
            "diagnosis": kind,
            "tags": ";".join(
                ["red" if kind == "vascular lesion" else "pigmented"] + ["scale"] * scaly
            ),
            "age": int(np.clip(random.normal(KINDS[kind].mean_age, 10), 5, 90)),
            "sex": random.choice(["female", "male"]),
            "site": random.choice(_SITES),
        }
        for shot in range(2):
            name = f"drawn_{lesion:04}_{shot}"
            draw_lesion(kind, lesion, shot, scaly=scaly).save(
                folder / f"images/{name}.jpg", quality=90
            )
            rows.append({"image_id": name} | record)
    with (folder / "labels.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)

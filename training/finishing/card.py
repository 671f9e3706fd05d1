"""The model card and the training curves."""

import io
import re
from collections.abc import Sequence
from pathlib import PurePath

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import dermray
from dermray.console import counted
from dermray.datasets import SPLITS
from dermray.model.folder import Model
from dermray.model.spec import ModelSpec
from dermray.training.data.examples import Examples
from dermray.training.finishing.figures import group_figures, usable_rows
from dermray.training.job import Epoch, Outcome
from dermray.training.recipe import Recipe
from dermray.vocabulary.diagnoses import display_name

CURVES_FILE = "curves.png"
CURVES_LINK = f"![Training curves]({CURVES_FILE})"
_NOTICE = "For research and data curation. This is not a medical device."


def model_card(
    outcome: Outcome, recipe: Recipe, examples: Examples, figures: dict[str, float]
) -> str:
    spec, history = outcome.model.spec, outcome.history
    how = "at one view, for want of time" if outcome.views == 1 else "with default settings"
    best = min(reversed(history), key=lambda epoch: epoch.validation_loss)
    halfway = ", and averaged with the model that it began from" if outcome.halfway else ""
    inputs = ", ".join(["the photo", *spec.members[0].metadata.fields])
    counts = [examples.class_counts(examples.rows(split)) for split in SPLITS]
    tag_counts = [examples.tag_truth[examples.rows(split)].sum(axis=0) for split in SPLITS]
    partial = [examples.partial[examples.rows(split)].sum() for split in SPLITS]
    left_out = int((~usable_rows(outcome.test_rows)).sum())
    data = [
        *zip([f"{display_name(name)} ({name})" for name in spec.classes], *counts, strict=True),
        *zip([f"tag: {name}" for name in spec.tags], *tag_counts, strict=True),
        *([("only benign or malignant", *partial)] if any(partial) else []),
        ("all images", *(len(examples.rows(split)) for split in SPLITS)),
    ]
    sections = [
        f"# dermray model {spec.fingerprint}",
        _NOTICE,
        f"`{recipe.backbone}` at {recipe.image_size} pixels, trained by dermray "
        f"{dermray.__version__}{' on ' + spec.photos if spec.photos else ''}. It takes {inputs}. "
        f"Epoch {best.number} of {len(history)} was kept, from {history[-1].minutes:.1f} minutes "
        f"of training{halfway}. `recipe.json` has every setting.",
        recipe.init and f"It began from `{PurePath(recipe.init).name}`, whose licence applies too.",
        recipe.teacher and f"It was taught by `{PurePath(recipe.teacher).name}`.",
        recipe.notes,
        "## Data",
        split_caveat(examples) or "No patient, lesion or file is in more than one split.",
        _table(["", *SPLITS], data),
        "## Figures",
        f"On the test split, which chose nothing, {how}. They hold only for photos "
        "like these; `dermray evaluate` adds intervals and subgroups."
        if figures
        else "There was no test image that it had not seen.",
        f"They leave out {counted(left_out, 'test image')} that could not be read, that an "
        "earlier model had seen, or that may be copies of other splits' images."
        if left_out
        else "",
        _table(["figure", "value"], [(name, f"{value:.3f}") for name, value in figures.items()]),
        *_by_group(outcome, examples),
        CURVES_LINK,
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _by_group(outcome: Outcome, examples: Examples) -> list[str]:
    if not (rows := list(group_figures(outcome.test_rows, examples.rows("test"), examples))):
        return []
    return [
        "BMCA is the mean, over the classes that a group has, of the share called right. Each "
        "figure has its 95% interval, by resampling patients or lesions, and its number of images. "
        "An image that is known only to be benign or malignant has no part in BMCA.",
        _table(["group", "BMCA", "malignancy AUC", "share unfamiliar"], rows),
    ]


def ensemble_card(spec: ModelSpec, summary: str, members: Sequence[Model]) -> str:
    """With its members' cards, as their data and licences are its own."""
    sections = [f"# dermray ensemble {spec.fingerprint}", _NOTICE, summary]
    for member in members:
        card = member.card() or f"# dermray model {member.spec.fingerprint}"
        paragraphs = re.sub(r"^#", "##", card.strip(), flags=re.MULTILINE).split("\n\n")
        sections += [text for text in paragraphs if text not in (_NOTICE, CURVES_LINK)]
    return "\n\n".join(sections) + "\n"


def split_caveat(examples: Examples) -> str | None:
    patients = examples.listing["patient_id"].is_null().to_numpy()
    if not (unknown := int((patients & (examples.lesions < 0)).sum())):
        return None
    return (
        f"No lesion or patient id is known for {counted(unknown, 'image')}. If some show the same "
        "lesion, the split may part them and the figures flatter: give the ids with --metadata."
    )


def curves(*histories: Sequence[Epoch]) -> bytes:
    """Of one run, or of each fold."""
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    losses, scores = figure.subplots(1, 2)
    for history in histories:
        numbers = [epoch.number for epoch in history]
        losses.plot(numbers, [epoch.training_loss for epoch in history], "C0.-", label="training")
        losses.plot(
            numbers, [epoch.validation_loss for epoch in history], "C1.-", label="validation"
        )
        for colour, name in enumerate(history[0].figures):
            values = [epoch.figures[name] for epoch in history]
            scores.plot(numbers, values, f"C{colour}.-", label=name)
    for axes, title in [(losses, "Loss"), (scores, "Validation, one view")]:
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(
            handles=list({line.get_label(): line for line in axes.lines}.values()), frameon=False
        )
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=90)
    return buffer.getvalue()


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        texts = (str(cell).replace("|", r"\|").replace("<", r"\<") for cell in cells)
        return f"| {' | '.join(texts)} |"

    return "\n".join(map(line, [header, ["---"] * len(header), *rows])) if rows else ""

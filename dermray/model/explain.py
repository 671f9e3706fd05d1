"""`explain`: one photo's heat map, from Python or the command line."""

import os

from dermray.errors import UserError
from dermray.images.thumbnails import as_jpeg
from dermray.model.folder import ModelSource, open_model
from dermray.model.heatmaps import Explainer, Explanation, find_target, require_head
from dermray.model.overlays import as_npy, as_png
from dermray.model.predictor import (
    ImageInput,
    PatientInput,
    Predictor,
    Views,
    as_patient,
    load,
    parse_views,
)
from dermray.model.views import FULL_VIEWS
from dermray.storage.outputs import check_output, write_output

Pathlike = str | os.PathLike[str]
_ENCODERS = {".png": as_png, ".jpg": as_jpeg, ".jpeg": as_jpeg}


def explain(
    image: ImageInput,
    model: ModelSource | Predictor,
    metadata: PatientInput = None,
    *,
    target: str | None = None,
    views: Views = FULL_VIEWS,
    out: Pathlike | None = None,
    raw: Pathlike | None = None,
) -> Explanation:
    """Classify one image, and map the evidence for `target` (by default, for the answer).

    `image` and `metadata` are as for `Predictor.predict`. For many images, pass the predictor from
    `load` as `model`. `out` names a PNG or JPEG for the overlay, and `raw` a `.npy` for the map.
    """
    patient, views = as_patient(metadata), parse_views(views)
    encode = _ENCODERS.get(os.path.splitext(out or "")[1].lower() or ".png")  # noqa: PTH122
    if encode is None:
        raise UserError(f"{out} must end in .png or .jpg.")
    for path in filter(None, (out, raw)):
        check_output(path)
    opened = model.model if isinstance(model, Predictor) else open_model(model)
    require_head(opened.spec)
    if target:
        find_target(opened.spec, target)

    predictor = model if isinstance(model, Predictor) else load(opened)
    explanation = Explainer(predictor).explain_photo(predictor.open(image), patient, views, target)
    if out:
        write_output(out, encode(explanation.overlay()))
    if raw:
        write_output(raw, as_npy(explanation.heat))
    return explanation

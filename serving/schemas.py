"""What the routes take and give. OpenAPI and `/docs` are made from these."""

from base64 import b64encode
from typing import Annotated, Any, get_type_hints

from fastapi import UploadFile
from pydantic import BaseModel, Field, create_model

from dermray.model.prediction import Prediction
from dermray.model.views import MAX_VIEWS
from dermray.retrieval.neighbors import MAX_K


def _about(description: str, example: Any = None, **limits: Any) -> Any:
    return Field(description=description, examples=None if example is None else [example], **limits)


def data_url(kind: str, data: bytes | None) -> str | None:
    return f"data:image/{kind};base64,{b64encode(data).decode()}" if data else None


Word = Annotated[str, Field(max_length=200)]
MAX_PHOTOS = 16
_JPEG = "data:image/jpeg;base64,/9j/4AAQ..."


class Upload(BaseModel, extra="forbid"):  # or a misspelt `age` would quietly change the answer
    """Every POST route takes this form, and lists the fields that it cannot use as `unused`."""

    image: Annotated[
        list[UploadFile],
        _about(
            "A JPEG, PNG, WebP, TIFF, BMP, HEIC or DICOM file. "
            f"Repeat it for up to {MAX_PHOTOS} photos of one lesion."
        ),
    ]
    age: Annotated[Word, _about("In years.", "60")] = ""
    sex: Annotated[Word, _about("male or female.", "female")] = ""
    site: Annotated[Word, _about("Where on the body.", "back")] = ""
    views: Annotated[
        Word, _about(f"Test views, 1 to {MAX_VIEWS}. auto spends them where in doubt.", "10")
    ] = "auto"
    target: Annotated[
        Word, _about("The diagnosis or tag to explain, if not the answer.", "mel")
    ] = ""
    k: Annotated[int, _about("How many similar cases.", 5, ge=1, le=MAX_K)] = 5
    where: Annotated[
        list[Word], _about("COLUMN=VALUE that similar cases must match. Repeatable.", ["site=face"])
    ] = []
    lesion_id: Annotated[Word, _about("The photo's own lesion, left out of similar cases.")] = ""
    patient_id: Annotated[Word, _about("Its own patient, left out likewise.")] = ""

    def given(self) -> list[str]:
        """The optional fields that are neither blank nor at their default."""
        return [
            name
            for name, value in self.model_dump(exclude={"image"}, exclude_defaults=True).items()
            if ("".join(value) if name == "where" else str(value)).strip()
        ]


# `Prediction` declares these fields and their types. Here each gets its words for the reference.
_TYPES = get_type_hints(Prediction)
_ABOUT = {
    "label": ("The likeliest diagnosis, if the model has any.", "mel"),
    "confidence": ("Its probability.", 0.81),
    "probabilities": (
        "By class name. They are no patient's risk.",
        {"bkl": 0.04, "mel": 0.81, "nv": 0.15},
    ),
    "malignancy": ("The summed probability of the model's malignant classes.", 0.81),
    "tags": ("Lesion tags over their threshold.", ["Plaque"]),
    "tag_confidences": ("Of every tag.", {"Plaque": 0.72}),
    "novelty": ("How unlike the training photos it is. Over 1 is unfamiliar.", 0.6),
    "unfamiliar": ("Unlike the training photos: do not trust the answer.", False),
    "photo_type": ("dermoscopic, clinical or other, as the model sees it.", "dermoscopic"),
    "problems": ("Any of: blurred, too small, too dark, too bright.", ["blurred"]),
    "outline": (
        "The lesion's border: x and y, in shares of the upright photo's width and height.",
        [[0.3, 0.2], [0.7, 0.4], [0.4, 0.8]],
    ),
    "lesion_area": ("The share of the photo inside the outline.", 0.11),
    "width": ("Of the upright photo, in pixels.", 600),
    "height": ("Of the upright photo, in pixels.", 450),
    "unused": ("The fields that were given, and had no effect on this answer.", ["sex"]),
    "views": ("Views spent.", 2),
    "model": ("The model's fingerprint.", "3f9a1c0b7e5d2a64"),
}


def _part_of_prediction(*names: str) -> Any:
    fields: Any = {name: (_TYPES[name], _about(*_ABOUT[name])) for name in names}
    return create_model("PartOfPrediction", **fields)


_Identified: Any = _part_of_prediction("unused", "model")
_Checked: Any = _part_of_prediction("unfamiliar", "unused", "model")
_Whole: Any = _part_of_prediction(*(n for n in _TYPES if n not in ("embedding", "view_features")))
_Summary: Any = _part_of_prediction(
    "label", "confidence", "malignancy", "unfamiliar", "photo_type", "problems"
)


class Photo(_Summary):
    weight: Annotated[float, _about("Its share of the lesion's answer.", 1.0)]


class Classification(_Whole):
    photos: Annotated[
        list[Photo],
        _about(
            "Each `image`'s own answer, in order. Fields that describe a single photo, such as "
            "`outline`, are of the first with the greatest weight."
        ),
    ]


class Embedding(_Identified):
    embedding: Annotated[list[float], _about("The centre view's features.", [0.12, -1.05, 0.33])]


class Case(BaseModel):
    """All but the distance is what the index's tables recorded, and never a prediction."""

    image_id: Annotated[str, _about("The file's stem.", "IMG_0412")]
    distance: Annotated[float, _about("1 - cosine, or Euclidean, as the index was built.", 0.08)]
    label: Annotated[str | None, _about("The recorded diagnosis.", "mel")]
    name: Annotated[str | None, _about("Its full name.", "Melanoma")]
    confirmation: Annotated[str | None, _about("How it was confirmed.", "histopathology")]
    tags: Annotated[list[str] | None, _about("Recorded lesion tags.", ["Plaque"])]
    lesion_id: Annotated[str | None, _about("The lesion.", "L-0171")]
    age: Annotated[float | None, _about("In years.", 65)]
    sex: Annotated[str | None, _about("male or female.", "female")]
    site: Annotated[str | None, _about("Where on the body.", "posterior torso")]
    thumbnail: Annotated[str | None, _about("A JPEG, as a data URL.", _JPEG)]


class Vote(BaseModel, from_attributes=True):
    label: Annotated[str, _about("The winner.", "mel")]
    shares: Annotated[
        dict[str, float], _about("Weighted for equally likely classes.", {"mel": 0.9, "nv": 0.1})
    ]
    counts: Annotated[dict[str, int], _about("Of neighbours.", {"mel": 3, "nv": 2})]


class Similar(_Checked):
    neighbors: Annotated[list[Case], _about("Nearest first, one for each lesion.")]
    vote: Annotated[Vote | None, _about("The neighbours' diagnosis, as a second opinion.")]
    index: Annotated[str | None, _about("The index's version. Null if none is usable.", "dr0195c2")]


class Analysis(Similar, Embedding, Classification):
    target: Annotated[str | None, _about("What the heat map explains.", "mel")]
    heatmap: Annotated[
        str | None,
        _about("A transparent PNG, to stretch over `photo`.", "data:image/png;base64,..."),
    ]
    photo: Annotated[str | None, _about("The upload as an upright JPEG without EXIF.", _JPEG)]


class IndexCard(BaseModel):
    version: Annotated[str, _about("Changes with each update.", "dr0195c2")]
    cases: Annotated[int, _about("How many it holds.", 5000)]
    filters: Annotated[
        dict[str, list[str]], _about("Values that `where` can ask for.", {"label": ["mel", "nv"]})
    ]


class ModelCard(BaseModel):
    model: Annotated[str, _about(*_ABOUT["model"])]
    backend: Annotated[str | None, _about("Null until ready.", "OpenVINO on CPU at bf16")]
    photos: Annotated[str, _about("The kind of photo that it knows.", "dermoscopy images")]
    classes: Annotated[list[str], _about("Its diagnoses.", ["mel", "nv"])]
    tags: Annotated[list[str], _about("Its lesion tags.", ["Plaque"])]
    names: Annotated[
        dict[str, str], _about("Full names of its and the index's diagnoses.", {"mel": "Melanoma"})
    ]
    fields: Annotated[list[str], _about("The patient's fields that it uses.", ["age", "site"])]
    sites: Annotated[list[str], _about("The body sites that are understood.", ["face", "hand"])]
    embedding_width: Annotated[int, _about("The length of an embedding.", 384)]
    card: Annotated[str, _about("The model card, in Markdown.", "# Model card ...")]
    index: Annotated[IndexCard | None, _about("Null without a usable index.")]


class Status(BaseModel):
    status: Annotated[str, _about("Always ok.", "ok")] = "ok"


class Problem(BaseModel):
    detail: Annotated[str, _about("The cause and the fix.", "'abc' is not an age.")]

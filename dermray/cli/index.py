import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import dermray
from dermray.cli import options
from dermray.cli.erase import Images, Lesions, Patients
from dermray.console import counted, say, warn

if TYPE_CHECKING:
    from dermray.retrieval.query import Similar

_Index = Annotated[str, typer.Argument(metavar="INDEX", help="The --out folder of `index build`.")]
_Where = Annotated[
    options.Many,
    typer.Option(metavar="COLUMN=VALUE", help="Only cases that match: site=face, age=40-60."),
]
_Conditions = Annotated[
    options.Many,
    typer.Option(
        "--where",
        metavar="COLUMN=VALUE",
        help="Only cases that match: consent=yes. The index remembers this; `all` lifts it.",
    ),
]


def build(
    results: options.Results,
    out: Annotated[str, typer.Option(metavar="INDEX", help="A new folder, or one to rebuild.")],
    labels: options.Labels = None,
    tags: options.Tags = None,
    metadata: options.Metadata = None,
    column: options.Columns = None,
    label_map: options.LabelMap = None,
    where: _Conditions = None,
    metric: Annotated[
        Literal["cosine", "euclidean"], typer.Option(help="The distance between embeddings.")
    ] = "cosine",
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="MODEL", help="The model of RESULTS, if it has moved."),
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Start afresh in an index of other results.")
    ] = False,
) -> None:
    """Index scored images, with their recorded diagnoses, for `search` and `serve`."""
    tables = options.tables(labels, tags, metadata, column, label_map)
    dermray.build_index(
        results, out, tables, where=where, metric=metric, model=model, replace=replace
    )


def add(
    index: _Index,
    results: options.Results,
    labels: options.Labels = None,
    tags: options.Tags = None,
    metadata: options.Metadata = None,
    column: options.Columns = None,
    label_map: options.LabelMap = None,
    where: _Conditions = None,
) -> None:
    """Bring an index up to date with RESULTS: new images, changed records and pruned images."""
    tables = options.tables(labels, tags, metadata, column, label_map)
    dermray.add_to_index(index, results, tables, where=where)


def remove(
    index: _Index,
    image: Images = None,
    lesion: Lesions = None,
    patient: Patients = None,
) -> None:
    """Erase cases from an index, so that no later `add` brings them back."""
    dermray.remove_from_index(
        index, images=image or (), lesions=lesion or (), patients=patient or ()
    )
    warn("RESULTS still holds these images. `dermray erase` removes them from there too.")


def search(
    image: Annotated[str, typer.Argument(metavar="IMAGE", help="One photo.")],
    index: Annotated[str, typer.Option("--index", metavar="INDEX", help="From `index build`.")],
    k: Annotated[int, typer.Option("-k", metavar="N", help="How many cases.")] = 5,
    where: _Where = None,
    lesion: Annotated[
        str | None, typer.Option(metavar="ID", help="The photo's own lesion, to leave out.")
    ] = None,
    patient: Annotated[
        str | None, typer.Option(metavar="ID", help="The photo's own patient, to leave out.")
    ] = None,
    all_photos: Annotated[
        bool, typer.Option("--all-photos", help="Allow several photos of one lesion.")
    ] = False,
    as_json: options.Json = False,
    out: Annotated[
        str | None, typer.Option(metavar="FILE.png", help="Draw the photo beside the cases.")
    ] = None,
) -> None:
    """Find the cases that look most like a photo."""
    similar = dermray.search(
        image,
        index,
        k,
        where=where,
        lesion_id=lesion,
        patient_id=patient,
        distinct=not all_photos,
        out=out,
    )
    if similar.unfamiliar:
        warn("This image is unlike those that the model was trained on. Do not trust the matches.")
    if len(similar.neighbors) < k:
        say(f"Only {counted(len(similar.neighbors), 'case')} qualified.")
    if as_json:
        answer = asdict(similar)
        for neighbor in answer["neighbors"]:
            del neighbor["digest"]
        print(json.dumps(answer, indent=2))
    elif similar.neighbors:
        _print(similar)


def _print(similar: "Similar") -> None:
    from dermray.cli.printing import print_table
    from dermray.vocabulary.diagnoses import display_name

    print_table(
        ["Distance", "Image", "Recorded diagnosis", "Confirmed by", "Patient", "Tags"],
        [
            [
                f"{neighbor.distance:.4f}",
                neighbor.image_id,
                neighbor.label and display_name(neighbor.label),
                neighbor.confirmation,
                neighbor.patient_summary,
                ", ".join(neighbor.tags or ()),
            ]
            for neighbor in similar.neighbors
        ],
    )
    if vote := similar.vote:
        shares = (f"{display_name(name)} {share:.0%}" for name, share in vote.shares.items())
        print(f"Their vote, for equally likely diagnoses: {', '.join(shares)}")

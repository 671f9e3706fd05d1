from typing import Annotated

import typer

import dermray
from dermray.cli import options
from dermray.console import printable, say

Images = Annotated[options.Many, typer.Option(metavar="ID", help="Its id or path.")]
Lesions = Annotated[options.Many, typer.Option(metavar="ID", help="All its photos.")]
Patients = Annotated[options.Many, typer.Option(metavar="ID", help="All their photos.")]


def erase(
    folders: Annotated[
        list[str],
        typer.Argument(metavar="RESULTS|INDEX...", help="Every folder that may hold them."),
    ],
    image: Images = None,
    lesion: Lesions = None,
    patient: Patients = None,
) -> None:
    """Erase a patient, lesion or image from results and indexes, and keep it from coming back."""
    summary = dermray.erase(
        folders, images=image or (), lesions=lesion or (), patients=patient or ()
    )
    for heading, names in [
        ("Delete these source files, and their rows in your tables:", summary.source_files),
        ("These models were trained on them. Delete or retrain them:", summary.models),
    ]:
        if names:
            print(heading, *(f"  {printable(name)}" for name in names), sep="\n")
    say("Exports, reports, backups and a bucket's old versions may still show them.")

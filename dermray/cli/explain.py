from typing import Annotated

import typer

import dermray
from dermray.cli import options
from dermray.console import counted, say


def explain(
    image: Annotated[str, typer.Argument(metavar="IMAGE", help="One photo.")],
    model: options.Model,
    out: Annotated[str, typer.Option(metavar="FILE.png", help="The heat map over the photo.")],
    age: Annotated[str | None, typer.Option(help="In years.")] = None,
    sex: Annotated[str | None, typer.Option(help="male or female.")] = None,
    site: Annotated[str | None, typer.Option(help="On the body, such as `back`.")] = None,
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="A diagnosis or tag, if not the answer.")
    ] = None,
    views: options.Views = "10",
    raw: Annotated[
        str | None, typer.Option(metavar="FILE.npy", help="Also save the map as numbers.")
    ] = None,
) -> None:
    """Show where in a photo the model found its evidence."""
    from dermray.vocabulary.diagnoses import display_name
    from dermray.vocabulary.patient import parse_site

    explanation = dermray.explain(
        image,
        model,
        {"age": age, "sex": sex, "site": parse_site(site)},
        target=target,
        views=views,  # type: ignore[arg-type]
        out=out,
        raw=raw,
    )
    prediction, name = explanation.prediction, display_name(explanation.target)
    if prediction.unfamiliar:
        say("This image is unlike those that the model was trained on. Do not trust its answer.")
    ranked = sorted(prediction.probabilities.items(), key=lambda entry: -entry[1])
    for label, probability in ranked[:3]:
        say(f"{probability:6.1%}  {display_name(label)}")
    if prediction.tags:
        say(f"Tags: {', '.join(prediction.tags)}")
    if not explanation.heat.any():
        say(f"No part of the photo speaks for {name}, so the map is empty.")
    say(f"Evidence for {name}, from {counted(prediction.views, 'view')}: {out}")

"""`demo`: every stage on drawn lesions, with no download."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import dermray
from dermray.cluster import ray_session
from dermray.console import heading, say
from dermray.datasets.synthetic import write_lesions
from dermray.errors import UserError
from dermray.storage.locations import Location
from dermray.training.run_folder import require_empty

_MARK = ".dermray-demo"
_TINY_NETWORK = {
    "backbone": "test_resnet",
    "pretrained": False,
    "image_size": 96,
    "epochs": 10,
    "batch_size": 16,
    "learning_rate": 5e-3,
    "photos": "drawn lesions, which have no medical meaning",
}


def demo(out: str | os.PathLike[str] = "runs/demo") -> None:
    """Draw lesions, train on them, then take a second set through every other stage."""
    if not Location.of(out).is_local:
        raise UserError(f"The demo writes to a local folder, not to {out}.")
    folder = Path(out).expanduser()
    if not (folder / _MARK).exists():
        require_empty(Location.of(folder))
        Location.of(folder / _MARK).write_bytes(b"")
    known, new = folder / "known", folder / "new"
    model, index = folder / "model", folder / "index"
    truth = {
        cases: dermray.Tables(labels=cases / "labels.csv", tags=cases / "labels.csv")
        for cases in (known, new)
    }

    heading("Draw lesions")
    for cases, lesions, first in [(known, 90, 0), (new, 30, 1000)]:
        if not (cases / "labels.csv").exists():
            write_lesions(cases, lesions, first)
        say(f"{2 * lesions} photos of {lesions} lesions: {cases}")
    with ray_session():
        heading("Train on Ray Train")
        dermray.train(known / "images", model, truth[known], settings=_TINY_NETWORK, engine="ray")
        heading("Score on Ray Data")
        for cases in (known, new):
            images, metadata = cases / "images", cases / "labels.csv"
            dermray.score(images, model, f"{cases}-scores", metadata=metadata, engine="ray")

    heading("Index the known lesions, and evaluate on the new ones")
    dermray.build_index(f"{known}-scores", index, truth[known])
    report = folder / "report.html"
    evaluation = dermray.evaluate(f"{new}-scores", truth[new], index=index, report=report)
    say(f"BMCA {evaluation.bmca:.3f} on {evaluation.n} new photos; chance is 0.333.")
    heading("Audit the new photos, and export their scores")
    audit = dermray.audit(f"{new}-scores", truth[new])
    say(" ".join(f"{finding}: {count}." for finding, count in audit.tally() if count is not None))
    dermray.export(f"{new}-scores", folder / "scores.csv")
    heading("Explain one photo, and find its like")
    photo = min((new / "images").iterdir())
    dermray.explain(photo, model, out=folder / "heatmap.png")
    dermray.search(photo, index, out=folder / "similar.png")

    heading("Next")
    say(next_steps(folder))


def next_steps(folder: Path) -> str:
    serve = ["dermray", "serve", "--model", f"{folder}/model", "--index", f"{folder}/index"]
    return f"""Open:
  {folder}/report.html   figures, charts and the surest mistakes
  {folder}/heatmap.png   where the model looked
  {folder}/similar.png   a photo beside its nearest cases
  {folder}/scores.csv    a row for each new photo

Try the web page:
{_activation()}  {shlex.join(serve)}

Then score and search your own photos:
  dermray score PHOTOS --model starter --out scores
  dermray index build scores --out index
  dermray search PHOTO --index index --out similar.png"""


def _activation() -> str:
    """`make demo` runs the command from an environment that the user's shell has not entered."""
    script = Path(sys.executable).with_name("activate")
    if shutil.which("dermray") == str(script.with_name("dermray")) or not script.exists():
        return ""
    return f"  source {shlex.quote(os.path.relpath(script))}\n"

import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from dermray.datasets.synthetic import draw_lesion, write_lesions
from tests.conftest import run_dermray

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


@pytest.mark.ray
def test_the_readmes_commands_run(tmp_path):
    write_lesions(tmp_path, 9)
    (tmp_path / "images").rename(tmp_path / "photos")
    labels = pd.read_csv(tmp_path / "labels.csv")
    labels[["image_id", "diagnosis"]].to_csv(tmp_path / "truth.csv", index=False)
    draw_lesion("nevus", 99).save(tmp_path / "lesion.jpg")
    lines = re.findall("^dermray (.*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    *finite, serve = map(shlex.split, lines)
    for command in finite:
        brief = ["--set", "epochs=1"] if command[0] == "train" else []
        run = run_dermray(*command, *brief, cwd=tmp_path)
        assert run.returncode == 0, run.stderr
    for name in ("similar.png", "heatmap.png", "report.html", "model/model.json"):
        assert (tmp_path / name).exists()

    command = [sys.executable, "-m", "dermray", *serve, "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as server:
        assert any(line.startswith("Ready at") for line in server.stderr)
        server.send_signal(signal.SIGTERM)
        assert server.wait(120) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_within_the_docs_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]

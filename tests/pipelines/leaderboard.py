"""Challenges whose figures from the official ISIC scorer are kept in `leaderboard.json`.

To renew that file, install `isic-challenge-scoring` (Python 3.13) and `numpy<2.3` anywhere and run
`python -m tests.pipelines.leaderboard ITS_PYTHON`.
"""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import dermray
from dermray.pipelines.isic import CLASSES
from tests.pipelines.answers import HAM, image_ids, write_answers, write_table

EXPECTED = Path(__file__).with_suffix(".json")
CHALLENGES = ("2018", "ties", "weights", "never called", "2019", "2019 model on 2018")
_SCORE = """
import json, pathlib, sys
from isic_challenge_scoring import ClassificationMetric, ClassificationScore
files = map(pathlib.Path, sys.argv[1:])
score = ClassificationScore.from_file(*files, ClassificationMetric.BALANCED_ACCURACY)
print(json.dumps(score.to_dict(rocs=False)))
"""


def write_challenge(name, folder):
    """Gives the RESULTS, the truth file and the year."""
    random, count = np.random.RandomState(0), 700  # a stream that NumPy promises to keep
    year = 2019 if name == "2019" else 2018
    columns = CLASSES[year]
    classes = CLASSES[2019][:-1] if "2019" in name else HAM
    truth = np.minimum(random.geometric(0.3, count) - 1, len(columns) - 1)
    own = [[c.upper()[:2] == columns[t][:2] for c in classes] for t in truth]
    votes = random.randint(1, 4 if name == "ties" else 1000, (count, len(classes))) ** 3
    votes = votes * np.where(own, 8, 1)
    if name == "never called":
        votes[:, classes.index("df")] //= 1000
    ids = [*image_ids(count - 1), "ISIC_0035068"]
    extra = {"score_weight": random.choice([0, 0.5, 1, 3], count)} if name == "weights" else {}
    one_hot = dict(zip(columns, np.eye(len(columns))[truth].T, strict=True))
    results = write_answers(
        folder / "results",
        classes,
        votes / votes.sum(axis=1, keepdims=True),
        image_id=ids,
        novelty=random.uniform(0.3, 1.05, count) + 0.3 * (truth == 8),
    )
    return results, write_table(folder / "truth.csv", image=ids, **one_hot, **extra), year


def official_figures(name, python):
    with TemporaryDirectory() as scratch:
        results, truth, year = write_challenge(name, Path(scratch))
        submission = dermray.export(results, Path(scratch) / "out.csv", format="isic", year=year)
        printed = subprocess.check_output([python, "-c", _SCORE, truth, submission.path])
    return json.loads(printed, parse_constant=lambda _: None)


if __name__ == "__main__":
    lines = [f'"{name}": {json.dumps(official_figures(name, sys.argv[1]))}' for name in CHALLENGES]
    EXPECTED.write_text("{\n" + ",\n".join(lines) + "\n}\n")

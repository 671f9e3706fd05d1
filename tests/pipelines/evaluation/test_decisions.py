"""Evaluating by lesion, at a threshold, and against other results."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics as sk
from typer.testing import CliRunner

import dermray
from dermray import Tables, UserError
from dermray.__main__ import app
from dermray.pipelines.evaluation.thresholds import safe_threshold
from dermray.pipelines.isic import MILK10K
from tests.pipelines.answers import answers_that_are, write_answers, write_table
from tests.pipelines.evaluation.test_report import Page

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
TWO = ("mel", "nv")


def both(melanoma):
    return np.c_[melanoma, 1 - np.array(melanoma)]


def truth(folder, **columns):
    return Tables(labels=write_table(folder / "truth.csv", **columns))


def test_each_lesion_is_judged_once_or_left_out_with_its_reason(tmp_path):
    stored = {
        "status": ["ok"] * 3 + ["error"] * 2 + ["ok"] * 4,
        "problems": [["blurred"]] + [[]] * 8,
        "split": ["unseen"] * 7 + ["train", "unseen"],
    }
    melanoma = [0.0, 0.7, 0.9, np.nan, np.nan, 0.5, 0.5, 0.5, 0.5]
    results = write_answers(tmp_path / "results", TWO, both(melanoma), **stored)
    labels = ["malignant", "mel", "nv", None, "nv", "mel", "nv", "nv", "nv"]
    tables = truth(tmp_path, dx=labels, lesion_id=list("AABBCDDEE"))
    found = dermray.evaluate(results, tables, per="lesion")
    assert (found.n, found.lesions, found.diagnosis.confusion) == (2, 5, [[1, 0], [1, 0]])
    left_out = {reason: n for reason, n in found.left_out if n}
    assert left_out == {"seen": 1, "conflicting_truth": 1, "errors": 1}


def test_macro_f1_is_that_of_the_milk10k_submission(tmp_path):
    random = np.random.default_rng(0)
    classes = ("akiec", "bcc", "bkl", "df", "mel", "nv", "scc", "vasc")
    labels = random.choice(MILK10K, 150).repeat(2)
    is_true = labels[:, None] == np.char.replace(np.char.upper(classes), "SCC", "SCCKA")
    odds = np.exp(random.normal(size=(300, 8)) + 2.5 * is_true)
    odds[:2] = np.nan
    stored = {"status": ["error"] * 2 + ["ok"] * 298, "photo_type": ["clinical", "other"] * 150}
    results = write_answers(tmp_path / "r", classes, odds / odds.sum(1, keepdims=True), **stored)
    tables = truth(tmp_path, dx=labels, lesion_id=[f"IL_{n // 2:03}" for n in range(300)])
    out = dermray.export(results, tmp_path / "out.csv", format="milk10k", tables=tables)
    sent = pd.read_csv(out.path, index_col="lesion_id")
    assert (tuple(sent.columns), set(sent.dtypes)) == (MILK10K, {np.dtype(float)})
    expected = sk.f1_score(labels[::2, None] == np.array(MILK10K), sent > 0.5, average="macro")
    assert dermray.evaluate(results, tables, per="lesion").macro_f1 == pytest.approx(expected)
    assert 0.2 < expected < 8 / 11


def test_a_safe_threshold_keeps_its_promise_as_often_as_it_says():
    draws = np.random.default_rng(0).random((2000, 93))  # so a threshold t catches 1 - t
    kept = np.mean([safe_threshold(cancers, 0.95, 0.95) <= 0.05 for cancers in draws])
    assert kept == pytest.approx(0.95, abs=0.015)
    assert safe_threshold(draws[0, :58], 0.95, 0.95) is None
    assert safe_threshold(np.r_[0.123456, np.ones(58)], 0.95, 0.95) == 0.1234


def test_cancers_are_counted_by_lesion_and_by_their_lowest_photo(tmp_path):
    results = write_answers(tmp_path / "results", TWO, both([0.75, 0.25] * 30 + [0.125]))
    tables = truth(tmp_path, dx=["mel"] * 60 + ["nv"], lesion_id=np.arange(61) // 2)
    safe = dermray.evaluate(results, tables).safe_threshold
    assert (safe.value, safe.cancers, safe.needed) == (None, 30, 59)
    assert "takes 59 malignant lesions" in safe.sentence()
    for per, value in [("image", 0.25), ("lesion", 0.5)]:
        safe = dermray.evaluate(results, tables, per=per, sensitivity=0.9).safe_threshold
        assert (safe.value, safe.specificity) == (value, 1)


def test_training_photos_give_no_threshold(tmp_path):
    results = write_answers(tmp_path / "results", TWO, both([0.9, 0.1]), split=["train"] * 2)
    found = dermray.evaluate(
        results, truth(tmp_path, dx=TWO), where="split=train", sensitivity=0.01
    )
    assert (found.malignant_auc, found.safe_threshold) == (1, None)


def test_a_threshold_is_judged_for_each_subgroup(tmp_path):
    melanoma = [0.5] * 20 + [0.5, 0.25] * 10 + [0.75] * 6 + [0.25] * 54
    results = write_answers(tmp_path / "results", TWO, both(melanoma))
    tables = truth(tmp_path, dx=["mel"] * 40 + ["nv"] * 60, age=[80] * 20 + [40] * 80)
    found = dermray.evaluate(results, tables, threshold=0.5)
    figures = (found.sensitivity, found.specificity, found.ppv, found.npv, found.referred)
    assert figures == pytest.approx((30 / 40, 54 / 60, 30 / 36, 54 / 64, 0.36))
    exact = stats.binomtest(30, 40).proportion_ci()
    assert found.intervals["sensitivity"] == pytest.approx(exact, abs=0.02)
    young, old = found.subgroups
    assert (young.sensitivity, old.sensitivity, old.specificity) == (0.5, 1, None)
    assert old.intervals["sensitivity"] == pytest.approx(stats.binomtest(20, 20).proportion_ci())


@pytest.mark.parametrize("per", ["image", "lesion"])
def test_results_do_not_differ_from_themselves_under_other_names(tmp_path, per):
    melanoma, hashes = np.random.default_rng(0).random(60), [f"{n:064}" for n in range(60)]
    results = write_answers(tmp_path / "a", TWO, both(melanoma), sha256=hashes)
    other = write_answers(tmp_path / "b", TWO, both(melanoma[::-1]), sha256=hashes[::-1])
    tables = truth(tmp_path, dx=["mel", "mel", "nv", "nv"] * 15, lesion_id=np.arange(60) // 2)
    found = dermray.evaluate(results, tables, against=other, per=per, threshold=0.5).against
    assert {(d.difference, d.verdict()) for d in found.differences.values()} == {
        (0, "no difference")
    }
    assert (found.changes.gained, found.changes.lost, found.caveats()) == (0, 0, [])


def test_a_comparison_is_paired_and_of_photos_that_neither_model_saw(tmp_path):
    labels, right = np.arange(205) % 2, np.arange(205) < 100
    better = right | (np.arange(205) >= 190)
    new = write_answers(
        tmp_path / "new", TWO, answers_that_are(better, labels), split=["train"] + ["unseen"] * 204
    )
    old = write_answers(
        tmp_path / "old",
        TWO,
        answers_that_are(right, labels)[:204],
        split=["train", "validation", "train"] + ["unseen"] * 201,
        status=["ok"] * 3 + ["error"] + ["ok"] * 200,
    )
    tables, page = truth(tmp_path, dx=np.take(TWO, labels)), tmp_path / "page.html"
    options = ["--labels", tmp_path / "truth.csv", "--against", old, "--threshold", 0.5]
    command = list(map(str, ["evaluate", new, *options, "--report", page]))
    assert "+0.070" in CliRunner().invoke(app, command, catch_exceptions=False).stdout
    assert "Right only in new: 14 images" in Page(page).text
    assert json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)["against"]["n"] == 200
    found = dermray.evaluate(new, tables, against=old).against
    assert (found.only_here, found.seen_here, found.seen_there, found.errors) == (1, 1, 3, 1)
    assert found.seen_paths["here"] == ["ISIC_0000000.jpg"]
    margin = 1.96 * np.sqrt(0.07 * 0.93 / 200)  # unpaired, it would be 0.1
    expected = (0.07 - margin, 0.07 + margin)
    assert found.differences["top1"].interval == pytest.approx(expected, abs=0.008)


def test_models_are_compared_on_the_classes_that_both_tell_apart(tmp_path):
    new = write_answers(tmp_path / "new", ("akiec", "scc", "nv"), [[0.3, 0.3, 0.4], [0, 0, 1]])
    old = write_answers(tmp_path / "old", ("nv", "akiec"), [[0.4, 0.6], [1, 0]])
    found = dermray.evaluate(new, truth(tmp_path, dx=["scc", "nv"]), against=old)
    assert (found.bmca, found.against.differences["bmca"].here) == (0.5, 1)
    assert "akiec + scc count as that" in found.against.notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 20}, "from 0 to 1"),
        ({"sensitivity": 95}, "such as 0.95"),
        ({"per": "patient"}, "image, lesion"),
        ({"against": "other"}, "none of these photos"),
    ],
)
def test_mistakes_are_explained(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    results = write_answers(tmp_path / "results", TWO, both([0.5]), sha256=["a" * 64])
    write_answers(tmp_path / "other", TWO, both([0.5]), sha256=["b" * 64])
    with pytest.raises(UserError, match=message):
        dermray.evaluate(results, truth(tmp_path, dx=["mel"]), **options)

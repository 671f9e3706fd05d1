import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk

import dermray
from dermray import Tables, UserError
from dermray.datasets.synthetic import draw_lesion
from dermray.results import Results, open_results
from tests.conftest import run_dermray
from tests.pipelines import leaderboard
from tests.pipelines.answers import HAM, answers_that_are, write_answers, write_table

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
TWO = ("mel", "nv")


@pytest.fixture
def judge(tmp_path):
    """Evaluate hand-written answers: `stored` are columns of RESULTS, and `table` the truth."""

    def run(classes, probabilities, table, stored=None, kind="labels", **options):
        results = write_answers(tmp_path / "results", classes, probabilities, **(stored or {}))
        tables = Tables(**{kind: write_table(tmp_path / "truth.csv", **table)})
        return dermray.evaluate(results, tables, **options)

    return run


def with_manifest(folder, **changes):
    results = open_results(folder)
    return Results(results.folder, results.manifest.model_copy(update=changes))


def sure_of(*names, classes=HAM):
    return answers_that_are([True] * len(names), [classes.index(n) for n in names], len(classes))


@pytest.mark.parametrize("challenge", leaderboard.CHALLENGES)
def test_figures_equal_the_official_scorers_for_our_export(challenge, tmp_path):
    official = json.loads(leaderboard.EXPECTED.read_text())[challenge]
    results, truth, _ = leaderboard.write_challenge(challenge, tmp_path)
    ours = dermray.evaluate(results, Tables(labels=truth))
    classes = {name.upper(): figures for name, figures in ours.diagnosis.classes.items()}
    assert ours.bmca == pytest.approx(official["aggregate"]["balanced_accuracy"], abs=1e-9)
    assert ours.auc == pytest.approx(official["macro_average"]["auc"], abs=1e-9)
    means = dict(ours.diagnosis.mean)
    assert means == pytest.approx({key: official["macro_average"][key] for key in means}, abs=1e-9)
    for figure in [*means, "ppv", "npv"]:
        own = {name: getattr(figures, figure) for name, figures in classes.items()}
        own = {name: 1 if value is None else value for name, value in own.items()}  # as it does
        assert own == pytest.approx(official["per_category"][figure], abs=1e-9), figure


def test_ranks_confusion_and_baselines_of_a_worked_example(judge):
    probabilities = [[0.6, 0.3, 0.1], [0.2, 0.5, 0.3], [0.4, 0.4, 0.2], [0.1, 0.7, 0.2]]
    found = judge(("a", "b", "c"), probabilities, {"label": list("aaab")})
    assert (found.n, found.top1, found.top5) == (4, 0.5, 1)
    assert found.bmca == pytest.approx((1 / 3 + 1) / 2)
    assert found.map == pytest.approx((1 + 1 / 3 + 1 / 2 + 1) / 4)
    assert found.diagnosis.confusion == [[1, 2, 0], [0, 1, 0], [0, 0, 0]]
    blind = {"bmca": 0.5, "auc": 0.5, "top1": 0.75, "top5": 1, "map": 0.875}
    assert found.baselines == pytest.approx(blind | {"macro_f1": (6 / 7 + 2 / 5) / 2})
    assert found.diagnosis.classes["c"].sensitivity is None
    assert found.malignancy is None


def test_every_row_that_is_left_out_is_counted_under_one_reason(judge):
    probabilities = sure_of("mel", "nv", "nv", "nv", "nv", "nv", "nv", "nv", "nv")
    probabilities[2] = np.nan
    stored = {
        "status": ["ok", "ok", "error", *["ok"] * 6],
        "split": ["test", "unseen", "unseen", "train", "validation", *["unseen"] * 4],
    }
    labels = ["Melanoma", "nevus", "mel", "nv", "nv", None, "scar", "benign", "nv"]
    found = judge(HAM, probabilities, {"dx": labels, "score_weight": [1] * 8 + [0]}, stored)
    assert (found.images, found.n, found.bmca) == (9, 2, 1)
    assert dict(found.left_out) == {
        "filtered": 0,
        "conflicting_truth": 0,
        "seen": 2,
        **dict.fromkeys(["no_truth", "zero_weight", "errors", "broad_truth", "missing_class"], 1),
    }
    assert found.missing_classes == {"scar": 1}
    assert found.strict_bmca == pytest.approx((1 / 2 + 1 + 0) / 3)
    assert "counted as wrong, BMCA is 0.500" in " ".join(found.caveats())


def test_truth_for_images_that_were_never_scored_is_pointed_out(judge):
    found = judge(HAM, sure_of("mel", "nv"), {"dx": ["mel", "nv", "nv", "nv", "mel"]})
    assert "at least 3 images that the results lack" in " ".join(found.caveats())


def test_metadata_for_other_images_does_not_hide_that_some_were_never_scored(tmp_path):
    results = write_answers(tmp_path / "results", HAM, sure_of("mel", "nv", "nv"))
    truth = write_table(tmp_path / "truth.csv", image=["ISIC_0000000", "gone"], dx=TWO)
    metadata = write_table(tmp_path / "metadata.csv", age=[40] * 9)
    found = dermray.evaluate(results, Tables(truth, metadata=metadata))
    assert "at least 1 image that the results lack" in " ".join(found.caveats())


def test_another_file_of_a_trained_isic_photo_is_left_out(judge):
    ids = ["ISIC_0000001", "ISIC_0000001_downsampled", "ISIC_0000002"]
    stored = {"image_id": ids, "split": ["train", "unseen", "unseen"]}
    found = judge(HAM, sure_of("nv", "nv", "nv"), {"image": ids, "dx": ["nv"] * 3}, stored)
    assert (found.n, found.left_out.seen) == (1, 2)


def test_a_bound_on_age_is_repeated_as_typed(judge):
    found = judge(HAM, sure_of(*TWO), {"dx": TWO, "age": [59, 60]}, where="age<60")
    assert (found.n, found.notes[0]) == (1, "Only images with age<60.")


def test_several_rows_for_an_image_are_not_taken_for_unscored_images(tmp_path):
    scores = {"Scale": [0.9], "Ulcer": [0.1]}
    results = write_answers(tmp_path / "results", (), np.empty((1, 0)), scores, tags=[["Scale"]])
    (tmp_path / "tags.csv").write_text("image,tags\nISIC_0000000,scale\nISIC_0000000,ulcer\n")
    found = dermray.evaluate(results, Tables(tags=tmp_path / "tags.csv"))
    assert "results lack" not in " ".join(found.caveats())


def test_results_without_a_row_are_refused(tmp_path):
    results = with_manifest(write_answers(tmp_path / "results", HAM, sure_of("nv")), parts=())
    with pytest.raises(UserError, match="no rows yet"):
        dermray.evaluate(results)
    with pytest.raises(UserError, match="no rows yet"):
        dermray.export(results, tmp_path / "out.csv")


def test_out_of_fold_figures_are_not_passed_off_as_the_ensembles(tmp_path):
    folder = write_answers(tmp_path / "results", HAM, sure_of("mel", "nv"), split=["test"] * 2)
    truth = write_table(tmp_path / "truth.csv", dx=TWO, lesion_id=["A", "B"])
    found = dermray.evaluate(with_manifest(folder, out_of_fold=True), Tables(labels=truth))
    assert (found.n, found.bmca) == (2, 1)
    assert [note.partition(":")[0] for note in found.notes] == ["Out of fold"]


def test_intervals_over_bare_images_come_with_a_warning(judge):
    assert "No lesion or patient is known" in judge(HAM, sure_of(*TWO), {"dx": TWO}).notes[0]


@pytest.mark.parametrize("flagged", [1, 6])
def test_many_unfamiliar_images_are_pointed_out(judge, flagged):
    stored = {"unfamiliar": np.arange(10) < flagged}
    found = judge(HAM, sure_of(*["nv"] * 10), {"dx": ["nv"] * 10}, stored)
    said = [note[:3] for note in found.notes if "unlike" in note]
    assert said == (["60%"] if flagged == 6 else [])


def test_one_class_has_no_average_precision(judge):
    found = judge(HAM, sure_of("mel", "mel"), {"dx": ["nv", "nv"]})
    assert (found.bmca, found.auc, found.diagnosis.mean.ap) == (0, None, None)


def test_a_subgroup_that_was_asked_for_is_shown_even_if_never_recorded(judge):
    found = judge(HAM, sure_of(*TWO), {"dx": TWO}, by=["age"], where="listed=yes")
    assert [(s.column, s.value, s.n) for s in found.subgroups] == [("age", "not recorded", 2)]


def test_another_photo_of_a_trained_lesion_is_left_out(judge):
    table = {"dx": ["mel", "mel", "nv"], "lesion_id": ["A", "A", "B"]}
    stored = {"split": ["train", "unseen", "unseen"]}
    found = judge(HAM, sure_of("mel", "mel", "nv"), table, stored)
    assert (found.n, found.left_out.seen) == (1, 2)


@pytest.mark.slow
def test_a_trained_lesion_is_known_even_if_score_had_no_metadata(
    lesions, tiny_model, tiny_results, tmp_path
):
    (tmp_path / "images").mkdir()
    rows = pd.read_parquet(tiny_results).groupby("split").head(2)
    for number, path in enumerate(rows["path"], 1000):  # pictures that are new to the model
        draw_lesion("nevus", number).save(tmp_path / "images" / path)
    model = shutil.copytree(tiny_model, tmp_path / "model")
    dermray.score(tmp_path / "images", model, tmp_path / "results", views=1, precision="fp32")
    assert set(pd.read_parquet(tmp_path / "results")["split"]) == {"unseen"}
    tables = Tables(labels=lesions / "labels.csv")
    assert dermray.evaluate(tmp_path / "results", tables).left_out.seen == 4
    moved = shutil.move(model, tmp_path / "moved")
    with pytest.raises(UserError, match="has moved"):
        dermray.evaluate(tmp_path / "results", tables)
    assert not dermray.score(tmp_path / "images", moved, tmp_path / "results", views=1).scored
    assert dermray.evaluate(tmp_path / "results", tables).left_out.seen == 4


def test_training_images_count_only_when_asked_for_and_with_a_warning(judge, tmp_path):
    with pytest.raises(UserError, match=r"2 seen in training.*--where split=train"):
        judge(HAM, sure_of("mel", "nv"), {"dx": TWO}, {"split": ["train"] * 2})
    tables = Tables(labels=tmp_path / "truth.csv")
    found = dermray.evaluate(tmp_path / "results", tables, where="split=train")
    assert found.n == 2
    assert "flatter" in found.notes[-1]


def test_a_tables_own_split_does_not_let_training_images_in(judge):
    table = {"dx": ["mel", "nv", "nv"], "split": ["val", "val", "test"]}
    stored = {"split": ["train", "unseen", "unseen"]}
    found = judge(HAM, sure_of("mel", "nv", "nv"), table, stored, where="split=validation")
    assert (found.n, found.left_out.seen, found.left_out.filtered) == (1, 1, 1)


@pytest.mark.parametrize("diagnoses", [None, ("unknown", "melanoma")])
def test_truth_that_is_only_benign_or_malignant_judges_seven_classes(judge, diagnoses):
    random = np.random.default_rng(0)
    malignant = random.random(200) < 0.3
    probabilities = random.dirichlet([1] * 7, 200).astype(np.float32)
    table = {"benign_malignant": np.where(malignant, "malignant", "benign")}
    if diagnoses:
        table["diagnosis"] = np.take(diagnoses, malignant.astype(int))
    found = judge(HAM, probabilities, table)
    risk = probabilities[:, [0, 1, 4]].sum(axis=1)
    false, true, _ = sk.roc_curve(malignant, risk, drop_intermediate=False)
    assert found.n == found.malignancy.n == 200
    assert found.malignant_auc == pytest.approx(sk.roc_auc_score(malignant, risk))
    assert found.malignant_specificity == pytest.approx(1 - false[true >= 0.95].min())
    if not diagnoses:
        assert found.auc == pytest.approx(found.malignant_auc)
        assert found.bmca == pytest.approx(sk.balanced_accuracy_score(malignant, risk > 0.5))


def test_malignancy_takes_the_images_that_have_no_exact_diagnosis_too(judge):
    table = {"dx": ["mel", "nv", None], "malignant": [1, 0, 0], "sex": ["male"] * 3}
    found = judge(HAM, sure_of("mel", "nv", "mel"), table)
    assert (found.n, found.left_out.broad_truth, found.malignancy.n) == (2, 1, 3)
    assert found.malignant_auc == found.subgroups[0].malignant_auc == 0.75


def test_tag_figures_of_a_worked_example(judge):
    stored = {
        "tag_scores": {
            "Scale": [0.9, 0.2, 0.8, 0.1],
            "Ulcer": [0.1, 0.7, 0.3, 0.2],
            "Scar": [0] * 4,
        },
        "tags": [["Scale"], ["Ulcer"], ["Scale"], []],
    }
    table = {"tags": ["scale", "scale;crust", "scale;ulcer", "none"]}
    found = judge((), np.empty((4, 0)), table, stored, kind="tags")
    assert (found.n, found.bmca, found.missing_tags) == (4, None, {"crust": 1})
    assert found.tag_map == pytest.approx((1 + 1 / 2 + 1) / 3)
    assert dict(found.tags.tags["Scale"]) == {"n": 3, "precision": 1, "recall": 2 / 3, "f": 0.8}
    assert found.tag_macro_f == pytest.approx(0.4)
    assert found.baselines == pytest.approx({"tag_map": 1, "tag_macro_f": (6 / 7 + 2 / 5) / 2})
    assert "Tag MAP leaves out 1 image with none of the model's tags." in found.caveats()
    assert "Macro means leave out 1 tag that no image has." in found.caveats()


def test_folder_names_are_the_truth_where_there_is_no_table(tmp_path):
    paths = ["melanoma/1.jpg", "melanoma/2.jpg", "nevus/1.jpg"]
    results = write_answers(tmp_path / "results", HAM, sure_of("mel", "nv", "nv"), path=paths)
    assert dermray.evaluate(results).bmca == 0.75


def test_subgroups_have_counts_and_their_own_figures(judge):
    table = {"dx": ["mel", "nv"] * 3, "Skin type": [10, 10, 2, 2, 2, None], "age": [29, 30] * 3}
    stored = {"sex": ["male"] * 4 + ["female", None], "site": ["nose", "scalp", "hand"] * 2}
    probabilities = answers_that_are([1, 1, 0, 1, 1, 0], [0, 1] * 3)
    found = judge(TWO, probabilities, table, stored, by=["skin_type"])
    assert [(s.column, s.value, s.n, s.classes, s.bmca) for s in found.subgroups] == [
        ("sex", "female", 1, 1, 1),
        ("sex", "male", 4, 2, 0.75),
        ("sex", "not recorded", 1, 1, 0),
        ("age", "under 30", 3, 1, 2 / 3),
        ("age", "30-44", 3, 1, 2 / 3),
        ("site", "head/neck", 4, 2, 1),
        ("site", "upper extremity", 2, 2, 0),
        ("skin_type", "2", 3, 2, 0.75),
        ("skin_type", "10", 2, 2, 1),
        ("skin_type", "not recorded", 1, 1, 0),
    ]


@pytest.mark.parametrize(
    ("where", "n"),
    [("site=face", 2), ({"age": "40-60"}, 2), ("clinic=B", 1), ("unfamiliar=no", 2), ("dx=mel", 1)],
)
def test_where_takes_the_rows_that_match(judge, where, n):
    table = {"dx": ["mel", "nv", "nv"], "site": ["nose", "face", "back"], "clinic": list("AAB")}
    stored = {"age": [40, 60, 61], "unfamiliar": [False, False, True]}
    found = judge(HAM, sure_of("mel", "nv", "nv"), table, stored, where=where)
    assert (found.n, found.left_out.filtered) == (n, 3 - n)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({"dx": ["eczema", "acne"]}, {}, "truth has eczema, acne, and the model akiec"),
        ({"dx": TWO, "clinic": ["A", "B"]}, {"by": ["clinc"]}, "Did you mean 'clinic'"),
        ({"dx": TWO, "score_weight": [1, "x"]}, {}, "score_weight of ISIC_0000001.jpg is 'x'"),
        ({"label": [0, 1]}, {}, "--column malignant=NAME"),
        ({"dx": TWO}, {"kind": "metadata"}, "no truth .* --labels"),
        ({"tags": ["scale", "ulcer"]}, {"kind": "tags"}, "gives no tags. .* --labels"),
        ({"dx": TWO}, {"by": "tags"}, "Use --where tags=NAME"),
    ],
)
def test_mistakes_are_explained(judge, table, options, message):
    with pytest.raises(UserError, match=message):
        judge(HAM, sure_of("mel", "nv"), table, **options)


def test_a_column_of_ids_is_refused_as_subgroups(judge):
    with pytest.raises(UserError, match="201 subgroups"):
        judge(HAM, sure_of(*["nv"] * 201), {"dx": ["nv"] * 201}, by=["image_id"])


def test_photos_of_one_patient_do_not_narrow_the_interval(judge):
    right, truth = np.repeat(np.arange(100) < 70, 8), np.repeat(np.arange(100) % 2, 8)
    table = {"dx": np.take(TWO, truth), "patient_id": np.repeat(np.arange(100), 8)}
    found = judge(TWO, answers_that_are(right, truth), table)
    low, high = found.intervals["top1"]
    assert (found.n, found.groups) == (800, 100)
    assert high - low == pytest.approx(2 * 1.96 * np.sqrt(0.7 * 0.3 / 100), rel=0.1)


def test_the_order_of_rows_changes_nothing(tmp_path):
    random = np.random.default_rng(0)
    probabilities = random.dirichlet([1, 1], 40)
    tables = Tables(labels=write_table(tmp_path / "truth.csv", dx=random.choice(TWO, 40)))
    ids = pd.read_csv(tables.labels[0])["image"].to_numpy()
    first, second = (
        dermray.evaluate(
            write_answers(tmp_path / name, TWO, probabilities[order], image_id=ids[order]), tables
        )
        for name, order in [("a", np.arange(40)), ("b", random.permutation(40))]
    )
    assert first.intervals["bmca"] is not None
    assert first.intervals == second.intervals


@pytest.mark.slow
def test_an_index_is_judged_by_neighbours_found_by_brute_force(lesions, tiny_results, tmp_path):
    tables = Tables(labels=lesions / "labels.csv", tags=lesions / "labels.csv")
    dermray.build_index(tiny_results, tmp_path / "index", tables, where="split=train")
    report = tmp_path / "report.html"
    found = dermray.evaluate(tiny_results, tables, index=tmp_path / "index", report=report)

    rows = pd.read_parquet(tiny_results)
    truth = pd.read_csv(lesions / "labels.csv").set_index("image_id")["diagnosis"]
    rows["truth"] = rows["image_id"].map(truth)
    rows["unit"] = [vector / np.linalg.norm(vector) for vector in rows["embedding"]]
    cases, shares = rows[rows["split"] == "train"], []
    for query in rows[rows["split"] == "test"].itertuples():
        nearest = cases.iloc[np.argsort(-np.stack(cases["unit"]) @ query.unit)]
        shares.append((nearest.drop_duplicates("lesion_id")["truth"][:5] == query.truth).mean())
    assert found.precision_at_5 == pytest.approx(np.mean(shares))
    page = report.read_text()
    assert page.count('<figure class="hit"') + page.count('<figure class="miss"') == 8 * 5

    blind = open_results(tiny_results).spec.model_copy(update={"classes": (), "tags": ()})
    embedded = with_manifest(tiny_results, model=blind)
    alone = dermray.evaluate(embedded, tables, index=tmp_path / "index", report=report)
    assert (alone.bmca, alone.n, alone.precision_at_5) == (None, found.n, found.precision_at_5)


@pytest.mark.slow
def test_the_command_prints_strict_json_or_a_summary(tmp_path):
    results = write_answers(tmp_path / "results", HAM, sure_of("mel", "nv", "nv"))
    truth = write_table(tmp_path / "truth.csv", dx=["mel", "mel", "nv"], ward=["[red]x"] * 3)
    arguments = ["evaluate", results, "--labels", truth, "--by", "ward"]
    printed = json.loads(run_dermray(*arguments, "--json").stdout, parse_constant=pytest.fail)
    assert (printed["n"], printed["bmca"], printed["tag_map"]) == (3, 0.75, None)
    assert printed.keys() >= {"top1", "top5", "map", "auc", "tag_macro_f"}
    lines = [line.split() for line in run_dermray(*arguments).stdout.splitlines()]
    assert ["BMCA", "0.750", "-", "0.500", "3"] in lines
    assert ["mel", *["0.000"] * 4, "0.500", "0.500", "0.000"] in lines  # of the confusion matrix
    assert ["ward:", "[red]x", "3", "2", "0.750"] in [line[:5] for line in lines]


@pytest.mark.slow
def test_a_label_cannot_steer_the_terminal(tmp_path):
    results = write_answers(tmp_path / "results", HAM, sure_of(*TWO))
    truth = write_table(tmp_path / "truth.csv", dx=["mel", "odd\x1b[2J"])
    assert "lacks: odd[2J (1)" in run_dermray("evaluate", results, "--labels", truth).stdout


def test_milk10ks_truth_counts_every_cancer(judge):
    codes = ["AKIEC", "BCC", "BEN_OTH", "BKL", "DF", "INF", "MAL_OTH", "MEL", "NV", "SCCKA", "VASC"]
    truth = np.arange(220) % len(codes)
    probabilities = np.random.default_rng(0).dirichlet(np.ones(7), len(truth))
    found = judge(HAM, probabilities, dict(zip(codes, np.eye(11)[truth].T, strict=True)))
    is_cancer, risk = np.isin(truth, [0, 1, 6, 7, 9]), probabilities[:, [0, 1, 4]].sum(axis=1)
    assert found.malignant_auc == pytest.approx(sk.roc_auc_score(is_cancer, risk))
    assert (found.counts["malignant_auc"], found.counts["bmca"]) == (220, 160)
    assert not found.unknown_malignancy


def test_a_diagnosis_of_unknown_malignancy_is_named_until_the_table_tells(judge, tmp_path):
    labels = ["mel", "nv", "melanoma mimic", "melanoma mimic"]
    found = judge(HAM, sure_of("mel", "nv", "nv", "nv"), {"dx": labels})
    assert (found.counts["malignant_auc"], found.unknown_malignancy) == (2, {"melanoma mimic": 2})
    assert "are malignant: melanoma mimic (2). Say so in a column" in " ".join(found.caveats())
    told = write_table(tmp_path / "told.csv", dx=labels, malignant=[None, None, "no", "no"])
    found = dermray.evaluate(tmp_path / "results", Tables(told))
    assert (found.counts["malignant_auc"], found.unknown_malignancy) == (4, {})


OWN_CLASSES = ("mel", "nv", "code 7")
OWN_ANSWERS = [[0.1, 0.2, 0.7], [0.2, 0.7, 0.1]]


def test_the_model_says_which_of_its_classes_are_malignant(judge):
    stored = {"malignant": {"code 7": True}}
    found = judge(OWN_CLASSES, OWN_ANSWERS, {"malignant": [1, 0]}, stored)
    assert (found.malignant_auc, found.bmca) == (1, 1)


def test_a_class_of_unknown_malignancy_is_named_and_not_taken_for_benign(judge):
    found = judge(OWN_CLASSES, OWN_ANSWERS, {"dx": ["mel", "nv"]})
    assert found.malignant_auc is None
    assert "whether these classes are malignant: code 7" in " ".join(found.notes)


def test_malignancy_is_judged_even_if_the_model_has_none_of_the_diagnoses(judge):
    found = judge(HAM, sure_of("bcc", "df"), {"dx": ["Merkel cell carcinoma", "scar"]})
    assert (found.n, found.malignant_auc, found.bmca) == (2, 1, None)
    assert found.left_out.phrases() == []


def test_a_tables_verdict_puts_any_diagnosis_in_a_benign_or_malignant_class(judge):
    table = {"dx": ["code 7", "actinic keratosis"], "malignant": [1, 0]}
    found = judge(("benign", "malignant"), [[0.1, 0.9], [0.9, 0.1]], table)
    assert (found.n, found.bmca) == (2, 1)


@pytest.mark.parametrize(
    ("labels", "top1", "is_said"), [(["AKIEC", "NV"], 1, True), (["AKIEC", "SCCKA"], 0, False)]
)
def test_scc_counts_as_akiec_only_against_the_seven_classes(judge, labels, top1, is_said):
    found = judge(("akiec", "nv", "scc"), [[0.25, 0.4, 0.35], [0.1, 0.8, 0.1]], {"dx": labels})
    assert found.top1 == top1
    assert ("the model's scc counts as akiec" in " ".join(found.notes)) == is_said


def test_a_subgroup_with_only_verdicts_keeps_its_malignancy_figure(judge):
    table = {"dx": ["mel", "nv", "benign", "malignant"], "clinic": list("aabb")}
    found = judge(HAM, sure_of("mel", "nv", "nv", "mel"), table, by=["clinic"])
    counts = {s.value: (s.counts.get("bmca"), s.counts["malignant_auc"]) for s in found.subgroups}
    assert counts == {"a": (2, 2), "b": (None, 2)}


def test_a_blank_cell_of_todays_table_wins_over_the_stored_value(judge):
    table = {"dx": ["mel", "nv"], "sex": ["male", None]}
    found = judge(HAM, sure_of("mel", "nv"), table, {"sex": ["female"] * 2, "age": [50.0] * 2})
    assert [s.value for s in found.subgroups] == ["male", "not recorded", "45-59"]

"""The rule for a lesion, safe thresholds, and the intervals of `--against`.

python -m benchmarks.decisions rules RESULTS TABLE     compares rules on the validation lesions
python -m benchmarks.decisions figures RESULTS TABLE   gives the figures of the test lesions
python -m benchmarks.decisions intervals               needs no data

TABLE has each photo's diagnosis, `lesion_id`, `split` and `image_type`.
"""

import argparse
import logging
from itertools import product

import numpy as np

import dermray
from dermray import metrics
from dermray.model.lesions import photo_weights, weighted_means
from dermray.resampling import interval

SENSITIVITY = CONFIDENCE = 0.95
HALVINGS = 200


def read(results, table, where, per):
    from dermray.pipelines.evaluation.sample import make_sample, read_photos
    from dermray.results import open_results
    from dermray.results.filters import Filter

    stored = open_results(results)
    photos, _ = read_photos(stored, dermray.Tables(labels=table), Filter.parse(where), ())
    photos["_seen"] = photos["_split"] == "train"  # validation lesions are what rules are chosen on
    return make_sample(stored, photos, per, [])


def compare_rules(results, table, where):
    from dermray.pipelines.lesions import is_spoiled

    sample = read(results, table, [*where, "split=validation"], "image")
    task = sample.diagnosis
    stored = sample.results.read(["photo_type", "problems", "unfamiliar"]).take(task.rows)
    clinical = stored["photo_type"].to_numpy() == "clinical"
    _, first, lesions, sizes = np.unique_all(sample.cases["_lesion"].to_numpy()[task.rows])
    several = sizes > 1
    truth = task.truth[first][several]
    print(f"{several.sum()} validation lesions with several photos")
    print("mean        clinical  spoiled   BMCA    AUC     F1  log loss")
    for mean, *weights in product(("arithmetic", "geometric"), (1 / 3, 2 / 3, 1), (0.2, 0.5, 1)):
        shares = photo_weights(lesions, clinical, is_spoiled(stored), *weights)
        values = task.scores if mean == "arithmetic" else np.log(task.scores.clip(1e-9))
        scores = weighted_means(values, lesions, shares, len(first))[several]
        if mean == "geometric":
            scores = np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)
        is_true = truth[:, None] == np.arange(scores.shape[1])
        print(
            f"{mean:11} {weights[0]:8.2f} {weights[1]:8.2f} {metrics.bmca(truth, scores):6.3f} "
            f"{metrics.mean_auc(truth, scores):6.3f} {metrics.macro_f(is_true, scores > 0.5):6.3f} "
            f"{-np.log(scores[is_true].clip(1e-9)).mean():9.3f}"
        )


def report_figures(results, table, where):
    where, tables = [*where, "split=test"], dermray.Tables(labels=table)
    for photos in ("clinical", "dermoscopic", "clinical,dermoscopic"):
        found = dermray.evaluate(
            results, tables, per="lesion", where=[*where, f"image_type={photos}"]
        )
        shown = [
            h for h in found.headlines() if h.key in ("bmca", "auc", "macro_f1", "malignant_auc")
        ]
        texts = (
            "{} {:.3f} ({:.3f} to {:.3f})".format(h.title, h.value, *h.interval) for h in shown
        )
        print(f"{photos}, {found.n} lesions: {', '.join(texts)}")
    task = read(results, table, where, "lesion").malignancy
    report_promises(task.truth, task.scores)


def report_promises(malignant, scores):
    """A threshold promises a sensitivity among all such lesions, for which the whole set stands in.

    The other half is a small sample of them, so it falls short more often by its own chance.
    """
    from dermray.pipelines.evaluation.thresholds import safe_threshold

    random, found = np.random.default_rng(0), {"safe": [], "plain": []}
    for _ in range(HALVINGS):
        fitted = random.permutation(len(scores)) < len(scores) // 2
        cancers = scores[fitted & malignant]
        thresholds = {
            "safe": safe_threshold(cancers, SENSITIVITY, CONFIDENCE),
            "plain": np.quantile(cancers, 1 - SENSITIVITY, method="lower"),
        }
        for name, threshold in thresholds.items():
            if threshold is not None:
                referred = scores >= threshold
                parts = [malignant, malignant & ~fitted, ~malignant & ~fitted]
                found[name].append([referred[part].mean() for part in parts])
    print(f"{malignant.sum()} of {len(scores)} lesions are malignant")
    for name, rates in found.items():
        whole, other, false = np.reshape(rates, (-1, 3)).T
        print(
            f"{name} threshold, in {len(rates)} halvings: reaches {SENSITIVITY:.0%} on the other "
            f"half in {np.mean(other >= SENSITIVITY):.1%}, and on the whole set in "
            f"{np.mean(whole >= SENSITIVITY):.1%}. Mean sensitivity {other.mean():.3f}, "
            f"specificity {1 - false.mean():.3f}"
        )


def report_coverage(trials, patients=200):
    """Two models with a known difference, on patients whose one to five photos are alike."""
    from scipy.special import ndtr

    from dermray.pipelines.evaluation.figures import Task, diagnosis_figures

    random, shifts = np.random.default_rng(0), np.array([1.0, 0.8])
    true = {"bmca": ndtr(shifts), "top1": ndtr(shifts), "auc": ndtr(shifts * 2**0.5)}
    covered = {key: [] for key in true}
    for _ in range(trials):
        groups = np.repeat(np.arange(patients), random.integers(1, 6, patients))
        count, truth = len(groups), (random.random(patients) < 0.3).astype(int)[groups]
        # Of each model's unit variance, half is the patient's, and most of that is common to both.
        common = 0.6 * random.normal(size=patients)[groups] + 0.5 * random.normal(size=count)
        found = []
        for shift in shifts:
            own = 0.14**0.5 * random.normal(size=patients)[groups] + 0.5 * random.normal(size=count)
            second = ndtr((2 * truth - 1) * shift + common + own)
            scores = np.c_[1 - second, second]
            task = Task(np.arange(count), groups, np.ones(count), ("a", "b"), truth, scores)
            found.append(diagnosis_figures(task)[0])
        for key, (first, other) in true.items():
            low, high = interval(found[0][key].values - found[1][key].values)
            covered[key].append(low <= first - other <= high)
    for key, hits in covered.items():
        print(f"{key}: the 95% interval covers the true difference in {np.mean(hits):.1%}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["rules", "figures", "intervals"])
    parser.add_argument("results", nargs="?")
    parser.add_argument("table", nargs="?")
    parser.add_argument("--where", action="append", default=[], help="such as collection=milk10k")
    parser.add_argument("--trials", type=int, default=1000)
    given = parser.parse_args()
    logging.getLogger("dermray").setLevel("WARNING")
    if given.part == "intervals":
        report_coverage(given.trials)
    elif given.table is None:
        parser.error(f"{given.part} needs RESULTS and TABLE")
    else:
        part = compare_rules if given.part == "rules" else report_figures
        part(given.results, given.table, given.where)


if __name__ == "__main__":
    main()

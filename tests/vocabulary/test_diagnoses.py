import pandas as pd
import pytest

from dermray.vocabulary import load
from dermray.vocabulary.diagnoses import display_name, is_malignant, map_to_classes

HAM10000 = ["akiec", "bcc", "bkl", "df", "mel", "nv", "vasc"]


def mapped(labels, classes):
    return map_to_classes(pd.Series(labels), classes).fillna("-").tolist()


def test_other_sources_map_onto_ham10000():
    labels = ["MEL", "Melanoma, NOS", "AK", "SCC", "ACK", "SEK", "Naevus", "eczema", None]
    assert mapped(labels, HAM10000) == ["mel", "mel", *["akiec"] * 3, "bkl", "nv", "-", "-"]


def test_only_the_invasive_carcinoma_is_scc_for_a_model_that_also_has_akiec():
    labels = ["AK", "Bowen's disease", "akiec", "SCC", "SCCKA", "keratoacanthoma"]
    assert mapped(labels, [*HAM10000, "scc"]) == ["akiec"] * 3 + ["scc"] * 3
    assert mapped(labels, HAM10000) == ["akiec"] * 6


def test_every_code_of_milk10k_is_benign_or_malignant():
    assert all(map(is_malignant, ["AKIEC", "BCC", "MAL_OTH", "MEL", "SCCKA", "other malignant"]))
    benign = ["BEN_OTH", "BKL", "DF", "INF", "NV", "VASC", "other benign", "inflammatory"]
    assert {is_malignant(code) for code in benign} == {False}


def test_a_broad_truth_is_not_guessed_into_a_narrow_class():
    assert mapped(["akiec", "benign", "Bowen's disease"], ["AK", "SCC", "NV"]) == ["-", "-", "SCC"]


def test_the_narrowest_class_takes_the_label():
    assert mapped(["lentigo maligna"], ["mel", "Melanoma in situ"]) == ["Melanoma in situ"]


def test_diagnoses_map_onto_a_benign_or_malignant_model():
    assert mapped(["mel", "nv", "acne"], ["benign", "malignant"]) == ["malignant", "benign", "-"]


def test_other_names_match_in_any_case_but_keep_their_signs():
    assert mapped(["ACNE  Vulgaris", "cd30-"], ["acne_vulgaris", "CD30+"]) == ["acne_vulgaris", "-"]


def test_no_labels_map_to_no_classes():
    assert mapped([None, None], HAM10000) == ["-", "-"]


@pytest.mark.parametrize(
    ("label", "name", "malignant"),
    [("mel", "Melanoma", True), ("SEK", "Seborrheic keratosis", False), ("acne", "acne", None)],
)
def test_a_label_has_a_full_name_and_a_verdict(label, name, malignant):
    assert (display_name(label), is_malignant(label)) == (name, malignant)


def test_every_name_in_the_vocabulary_finds_its_own_diagnosis():
    for name, entry in load("diagnoses").items():
        assert {display_name(alias) for alias in (name, *entry["aliases"])} == {name}
        assert is_malignant(name) is not None

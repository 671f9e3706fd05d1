import pandas as pd
import pytest

from dermray.vocabulary.diagnoses import display_name, is_malignant, map_to_classes, narrower_label
from dermray.vocabulary.diagnosis_parts import DIAGNOSES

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
    assert mapped(["mel", "nv", "pinta"], ["benign", "malignant"]) == ["malignant", "benign", "-"]


def test_other_names_match_in_any_case_but_keep_their_signs():
    assert mapped(["ACNE  Vulgaris", "cd30-"], ["acne_vulgaris", "CD30+"]) == ["acne_vulgaris", "-"]


def test_no_labels_map_to_no_classes():
    assert mapped([None, None], HAM10000) == ["-", "-"]


@pytest.mark.parametrize(
    ("label", "name", "malignant"),
    [("mel", "Melanoma", True), ("SEK", "Seborrheic keratosis", False), ("pinta", "pinta", None)],
)
def test_a_label_has_a_full_name_and_a_verdict(label, name, malignant):
    assert (display_name(label), is_malignant(label)) == (name, malignant)


def test_every_name_in_the_vocabulary_finds_its_own_diagnosis():
    for name, term in DIAGNOSES.names():
        assert display_name(name) == term
        assert (is_malignant(name) is None) == ("Indeterminate" in DIAGNOSES.lineage(term))


BY_PARTS = {
    "mel": [
        *["melanoma (less than 0.76 mm)", "melanoma (0.76 to 1.5 mm)", "Melanoma >1,5mm"],
        *["melanoma-acral-lentiginous", "nodular-melanoma-(nm)", "malignant- melanoma", "2. mel"],
        *["Melanoma Invasive, Arising in a congenital nevus", "Melanoma Invasive, Blue nevus-like"],
        *["lentigo maligna melanoma in situ", "Melanomas, Clark level IV", "spitzoid melanoma"],
        *["MM in situ", "melanoma, no ulceration", "melanoma (Breslow 0.8)", "SK-like melanoma"],
        *["nevus-associated melanoma", "melanoma ex nevus", "Melanoma, invasive (Clark III)"],
        "Malignant::Malignant melanocytic proliferations (Melanoma)::Melanoma in situ",
    ],
    "nv": [
        *[
            "combined nevus",
            "Naevi, congenital",
            "benign-melanocytic nevus",
            "Blue nevus, Cellular",
            "nevus of the left forearm",
        ],
        *[
            "dysplastic_compound_nevus with mild atypia",
            "Nevus, NOS, Dermal",
            "Melanocytic Nevi (NV)",
        ],
    ],
    "bcc": ["nodular BCC", "basal-cell-carcinoma-superficial", "Basal Cell Carcinoma (BCC)"],
    "bkl": ["seborrheic-keratosis-irritated", "Benign Keratosis-like Lesions (BKL)", "lentigo"],
    "akiec": ["squamous-cell-carcinoma-in-situ", "malignant- sccis", "hypertrophic AK", "AK/SCC"],
    "scc": ["squamous-cell-carcinoma-keratoacanthoma", "SCC, invasive, well differentiated"],
    "vasc": ["Hemangioma, Tufted", "subungual haemorrhage"],
    "-": ["epidermal nevus", "nevus sebaceus", "Becker's nevus", "nevus depigmentosus", "BCC/SCC"],
}


@pytest.mark.parametrize("name", BY_PARTS)
def test_a_diagnosis_is_understood_by_its_parts(name):
    labels = BY_PARTS[name]
    found = dict(zip(labels, mapped(labels, [*HAM10000, "scc"]), strict=True))
    assert found == dict.fromkeys(labels, name)


@pytest.mark.parametrize(
    "label",
    [
        *["melanoma mimic", "non-melanoma", "rule out melanoma", "r/o melanoma", "melanoma?"],
        *[
            "not melanoma",
            "melanoma (-)",
            "melanoma: negative",
            "history of melanoma",
            "melanoma 0",
        ],
        *["melanoma-like blue nevus", "melanoma-mimicking keratosis", "pigmented non-melanoma"],
        *["nevus or melanoma", "nevus vs melanoma", "melanoma scar", "juvenile melanoma"],
        *["malignant blue nevus", "benign melanoma", "invasive nevus", "premalignant", "AIMP"],
        *["nevus associated with melanoma", "Benign::Melanoma", "atypical Spitz nevus"],
        *["benign or malignant", "melanoma arising in a nevus, ruled out", "pseudomelanoma"],
        *["!melanoma", "-melanoma", "melanoma [-]", "melanoma (+/-)", "≠ melanoma", "CA"],
        *["melanoma arising in a nevus: negative", "melanoma, resembling nevus but benign"],
        *["Benign: nevus: melanoma", "Benign::Nevus::Melanoma", "Malignant::Melanoma::ruled out"],
        *["Indeterminate: nevus", "nevus, congenital, by history, with melanoma"],
        *["SK with severe dysplasia", "bowenoid wart", "Spitz nevus with atypia", "nevus in situ"],
    ],
)
def test_nothing_is_guessed_across_benign_and_malignant(label):
    assert is_malignant(label) is None
    assert mapped([label], [*HAM10000, "benign", "malignant"]) == ["-"]


def test_the_archives_paths_may_hold_a_word_of_doubt_in_a_standard_name():
    path = "Benign:Flat melanotic pigmentations - not melanocytic nevus:Ephelis"
    assert (display_name(path), is_malignant(path)) == ("Ephelis", False)


def test_several_diagnoses_of_one_verdict_have_that_verdict():
    assert [is_malignant(label) for label in ("BCC/SCC", "nevus or lentigo")] == [True, False]


def test_subtypes_stay_classes_of_their_own_but_their_spellings_do_not():
    classes = ["melanoma (< 1 mm)", "melanoma (> 1 mm)", "Nevus, Balloon cell", "nv"]
    labels = ["Melanoma (> 1 mm)", "melanoma", "balloon_cell_naevi", "halo nevus"]
    assert mapped(labels, classes) == [classes[1], "-", *classes[2:]]


def test_a_class_of_leftovers_takes_only_what_no_class_beside_it_could_be():
    classes = [*HAM10000, "BEN_OTH", "MAL_OTH", "INF"]
    labels = ["sebaceous hyperplasia", "Kaposi's sarcoma", "verruca", "benign", "carcinoma"]
    assert mapped(labels, classes) == ["BEN_OTH", "MAL_OTH", "INF", "-", "-"]
    assert narrower_label("BEN_OTH", "scar") == "scar"
    assert narrower_label("BEN_OTH", "nv") is None


def test_stacked_subtypes_do_not_contradict_each_other():
    finer = "Melanoma Invasive, Superficial spreading"
    assert narrower_label("Melanoma Invasive", finer) == finer
    assert narrower_label("Melanoma in situ", finer) is None

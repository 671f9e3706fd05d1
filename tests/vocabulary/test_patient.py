import subprocess
import sys

import pandas as pd
import pytest

from dermray.errors import UserError
from dermray.vocabulary import load
from dermray.vocabulary.patient import SITES, Patient, site_lineage


@pytest.mark.parametrize(
    ("typed", "years"),
    [
        *[(45, 45), ("45.0", 45), ("45,5", 45.5), ("85+", 85), (">89", 89), (0, 0)],
        *[("AGE_30_TO_39", 34.5), ("AGE_80_OR_ABOVE", 80)],
        *[("45 years", 45), ("6 months", 0.5), ("40-50", 45), ("\uff14\uff15", 45)],
    ],
)
def test_ages_are_read_as_typed(typed, years):
    assert Patient.parse(age=typed).age == years


@pytest.mark.parametrize("blank", [None, float("nan"), pd.NA, "", " ", "unknown", "N/A", "?"])
def test_blanks_are_missing(blank):
    assert Patient.parse(blank, blank, blank) == Patient(None, None, None)


@pytest.mark.parametrize("age", [450, -1, "old", "inf", "1e999", "1970-03-04"])
def test_an_impossible_age_is_refused(age):
    with pytest.raises(UserError, match=f"'{age}' is not an age"):
        Patient.parse(age=age)


def test_spellings_of_sex_agree():
    typed = ["M", "Male", "man", "f", "FEMALE", "woman", "other"]
    assert [Patient.parse(sex=sex).sex for sex in typed] == ["male"] * 3 + ["female"] * 3 + [None]


def test_a_coded_sex_is_not_guessed():
    with pytest.raises(UserError, match="'1' is not understood"):
        Patient.parse(sex=1)


@pytest.mark.parametrize(
    ("typed", "site"),
    [
        ("back", "posterior torso"),
        ("Posterior_Torso", "posterior torso"),
        ("trunk", "torso"),
        ("Left FOREARM", "forearm"),
        ("Head and neck", "head/neck"),
        ("head_neck_face", "head/neck"),
        ("genital areas", "genital"),
        ("Right Leg - Upper", "lower extremity"),
        ("Paraspinal lower back", "posterior torso"),
        ("l upper lateral chest", "lateral torso"),
        ("Tip of nose", "nose"),
        ("back of the hand", "hand"),
    ],
)
def test_sites_mean_the_same_across_sources(typed, site):
    assert Patient.parse(site=typed).site == site


def test_a_site_that_is_not_understood_is_refused_with_the_nearest():
    with pytest.raises(UserError, match="Did you mean 'forearm'"):
        Patient.parse(site="forarm")


def test_a_site_leads_to_broader_ones():
    assert site_lineage("hand") == ("hand", "upper extremity")
    assert site_lineage("chest") == ("chest", "anterior torso", "torso")


def test_every_name_in_the_vocabulary_finds_its_own_site():
    for site, entry in load("sites").items():
        assert {Patient.parse(site=name).site for name in (site, *entry["aliases"])} == {site}
        assert {*site_lineage(site), *entry.get("overlaps", ())} <= set(SITES)


def test_what_the_predictor_needs_costs_no_pandas():
    code = (
        "import sys, dermray; from dermray.vocabulary import diagnoses, patient; dermray.Tables();"
        "diagnoses.is_malignant('mel'); sys.exit('pandas' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_region_with_its_parts_is_the_finest_of_them():
    written = ["Head and neck::Head::Face", "face (left cheek)", "Torso Front Top Half"]
    assert [Patient.parse(site=site).site for site in written] == ["face", "face", "anterior torso"]
    with pytest.raises(UserError, match="not understood"):
        Patient.parse(site="back, left arm")

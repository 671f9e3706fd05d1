import pytest

from dermray.model.metadata import FIELDS, MetadataEncoding
from dermray.model.views import View
from dermray.vocabulary.patient import Patient

ENCODING = MetadataEncoding(fields=FIELDS, sites=("head/neck", "upper extremity"))


def encode(patient, encoding=ENCODING, size=(600, 450), view=View()):  # noqa: B008
    return encoding.encode(patient, size, (1, 1, 1), view).tolist()


@pytest.mark.parametrize(("age", "above"), [(0, 0), (4.9, 0), (5, 1), (45, 9), (90, 18), (104, 18)])
def test_an_age_on_a_threshold_counts_as_above_it(age, above):
    assert encode(Patient(age=age))[:18] == [1] * above + [-1] * (18 - above)


def test_what_is_missing_or_rare_is_all_zeros():
    assert encode(Patient()) == encode(Patient.parse(site="back")) == [0] * 21


def test_sex_is_signed_and_a_site_falls_back_to_its_region():
    assert encode(Patient.parse(sex="M", site="hand"))[18:] == [1, 0, 1]
    assert encode(Patient.parse(sex="F"))[18] == -1


def test_a_field_that_training_never_saw_has_no_effect():
    assert encode(Patient(60, "male"), MetadataEncoding()) == [0] * 19


def test_a_measurement_that_was_constant_in_training_has_no_effect():
    encoding = MetadataEncoding(ranges=[(9, 9)] * 2 + [(1, 1)] * 3 + [(0.5, 1), (-1, 1), (-1, 1)])
    vector = encode(Patient(), encoding, size=(6000, 4000), view=View(0.75, 1, -0.5))
    assert vector[19:] == [0, 0, 0, 0, 0, 0, 1, -0.5]

import pyarrow as pa
import pytest

from dermray.results.filters import Filter

AGES = [0.5, 29.0, 29.5, 30.0, 49.5, 69.5, 70.0, None]


@pytest.mark.parametrize(
    ("where", "ages"),
    [
        ("age=0-29", [0.5, 29, 29.5]),
        ("age=30-49", [30, 49.5]),
        ("age=50-69", [69.5]),
        ("age=70+", [70]),
        ("age=29", [29, 29.5]),
        ("age=29.5", [29.5]),
        ("age=0-29.25", [0.5, 29]),
        ("age<=29", [0.5, 29]),
    ],
)
def test_a_range_of_ages_takes_its_last_year_whole(where, ages):
    cases = pa.table({"age": AGES})
    assert cases.filter(Filter.parse(where).matches(cases))["age"].to_pylist() == ages

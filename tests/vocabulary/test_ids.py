import pandas as pd
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dermray.vocabulary.ids import id_key, id_keys


def test_only_what_a_spreadsheet_changes_is_forgiven():
    written = ["00482", "482", "482.0", " 482,00", "000", "4820", "P007", "p7", "0.5", "1.10"]
    assert list(map(id_key, written)) == [*["482"] * 4, "0", "4820", "p007", "p7", "0.5", "1.10"]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.text("001.,aP \t\nİΣ\u0663") | st.none()))
@example(["İ1", "ΟΔΟΣ", "1.00", None])
def test_a_column_gets_the_keys_of_its_cells(ids):
    keys = id_keys(pd.Series(ids, index=[7] * len(ids), dtype="str"))
    assert keys.fillna("-").tolist() == ["-" if text is None else id_key(text) for text in ids]

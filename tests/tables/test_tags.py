import pandas as pd
import pytest

from dermray.datasets.cases import Tables, read_cases
from dermray.errors import UserError
from tests.joining import listing


@pytest.mark.parametrize(
    ("table", "tags"),
    [
        ("image,Scale,Papule,smoke,Gray / a,1,1,1,0 / b,0,0,1,0", [["Papule", "Scale"], []]),
        ("image,Scale,Do not consider this image / a,1,0 / b,1,1", [["Scale"], None]),
        ("image,Scale,exclude / a,1,no / b,1,blurred", [["Scale"], None]),
        ("image,Scale,malignant,follow_up,is_valid / a,1,1,1,1 / b,0,0,0,1", [["Scale"], []]),
        ("image,Scale,Ulcer / a,1,0 / b,,", [["Scale"], None]),
        ("image,Scale,Ulcer / a,x,x / b,,", [["Scale", "Ulcer"], []]),
        ("image,tags / a,scale; papule / b,Scale", [["papule", "scale"], ["scale"]]),
        ('image,tags / a,"scale, papule" / b,', [["papule", "scale"], []]),
        ("image,tags / a,\"['scale', 'ulcer']\" / b,[]", [["scale", "ulcer"], []]),
        ("image,tags / a,none / b,unknown", [[], None]),
        ("image,tags / a,none / b,", [[], None]),
        ("image,tag / a,scale / a,papule", [["papule", "scale"], None]),
    ],
)
def test_each_layout_of_tags_gives_its_lists(join, table, tags):
    assert join(tags=table)["tags"] == tags


def test_many_tags_are_counted_and_the_withdrawing_column_is_not_called_unused(join, capsys):
    join(tags=f"image,{','.join(f'tag{n}' for n in range(12))},exclude / a{',1' * 12},0")
    assert capsys.readouterr().err.endswith("tag9,... (12 columns)\n")


def test_chosen_tags_are_the_only_ones(join):
    table = "image,dx,itch,bleed,red / a,nv,True,UNK,1 / b,mel,False,True,1"
    assert join(labels=table, columns={"tags": "itch,bleed"})["tags"] == [["itch"], ["bleed"]]


def test_tag_tables_add_to_each_other(join):
    tables = ["image,papule / a,1 / b,0", "image,red / a,1"]
    assert join(tags=tables)["tags"] == [["papule", "red"], []]


def test_parquet_lists_are_tags(tmp_path):
    table = pd.DataFrame({"image": ["a", "b"], "tags": [["ulcer", "scale"], []]})
    table.to_parquet(tmp_path / "t.parquet")
    cases = read_cases(listing("a.jpg b.jpg"), Tables(tags=tmp_path / "t.parquet"))
    assert cases["tags"].tolist() == [["scale", "ulcer"], []]


@pytest.mark.parametrize("column", ["sunscreen", "red hair", "negative", "Raucher"])
def test_a_yes_no_column_that_names_no_known_finding_is_a_doubt(join, column):
    table = f"image,Scale,{column},smoke / a,1,1,1 / b,0,1,0"
    with pytest.raises(UserError, match=f"tell for {column}. .*--column '?tags=Scale,{column}'?$"):
        join(tags=table)
    assert join(tags=table, columns={"tags": "Scale"})["tags"] == [["Scale"], []]
    assert join(tags=table, columns={"tags": column})["tags"] == [[column]] * 2


@pytest.mark.parametrize(
    "column", ["Brown(Hyperpigmentation)", "has_ulceration", "milia-like cysts", "tag_own", "tag7"]
)
def test_a_finding_needs_no_option_and_a_column_of_zeros_is_no_doubt(join, column):
    assert join(tags=f"image,{column},sunscreen / a,1,0 / b,0,0")["tags"] == [[column], []]


def test_a_tag_written_twice_counts_once(join):
    assert join(tags="image,tags / a,red;Red;flat / b,flat")["tags"] == [["flat", "red"], ["flat"]]

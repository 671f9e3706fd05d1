import pyarrow as pa
import pytest
import typer
from typer.testing import CliRunner

from dermray import Tables, UserError, merge_labels
from dermray.cli.labels import merge
from dermray.datasets.cases import read_cases
from dermray.tables.label_map import LabelMap
from dermray.tables.label_names import RULES, merge_names
from tests.joining import listing

HEADER = "name,merged_into,similarity,decision\n"


def decision(name, reference, rule="safe"):
    return merge_names([name], [reference], rule)["decision"].item()


@pytest.mark.parametrize(
    "pair",
    [
        "Lymphoedema / lymphedema",
        "glomus tumours / Glomus tumor",
        "spider naevi / spider nevus",
        "Sézary's syndrome / sezary syndrome",
        "keratosis, stucco / stucco keratosis",
        "dermato-fibroma / dermatofibroma",
        "molluscum contagiosa / moluscum contagiosum",
        "neurofibromata / neurofibroma",
        "toxic epidermal necrolysis (TEN) / toxic epidermal necrolysis",
        "pityriasis versicolor / pityriasis vesricolor",
        "onychomycosis / onycomycosis",
        "Sneddons Syndrome / Sneddon's syndrome",
        "wells' syndrome / Well's syndrome",
        "dysplastic naevus syndrome / dysplastic nevus syndrome",
        "yellow nail syndrome (YNS) / yellow nails syndrome",
    ],
)
def test_spellings_of_one_name_merge(pair):
    assert decision(*pair.split(" / ")) == "merged"


@pytest.mark.parametrize(
    "pair",
    [
        "hyperpigmentation / hypopigmentation",
        "macroglossia / microglossia",
        "atypical nevus / typical nevus",
        "melanoma / melanosis",
        "bullous pemphigus / bullous pemphigoid",
        "neutrophilic dermatosis / neutrophilic dermatitis",
        "angiomyxoma / angiomyoma",
        "chondroma / chordoma",
        "scleredema / scleroderma",
        "scleredema / sclerema",
        "cellulite / cellulitis",
        "milia / miliaria",
        "papular eruption / macular eruption",
        "perianal dermatitis / perineal dermatitis",
        "neurofibromatosis type 1 / neurofibromatosis type 2",
        "albinism type II / albinism type III",
        "type 1 grade 2 / type 2 grade 1",
        "vitamin A deficiency / vitamin E deficiency",
        "CD30+ lymphoma / CD30- lymphoma",
        "psoriasis (guttate) / psoriasis",
        "pseudolymphoma / lymphoma",
        "erythrokeratoderma / erythroderma",
        "lichen planus / lichen planopilaris",
        "hidradenitis / hidradenoma",
        "planar wart / plantar wart",
        "annular lesion / angular lesion",
        "papillary eruption / papular eruption",
        "tuberculid / tuberculoid",
        "giant syndrome / Gianotti syndrome",
        "rubella / rubeola",
        "scleroma / sclerema",
        "brachial cyst / branchial cyst",
        "perineal ulcer / peroneal ulcer",
        "melanoma stage IIa / melanoma stage IIIa",
        "melanoma <1 mm / melanoma >1 mm",
        "melanoma? / melanoma",
        "CD30- lymphoma / CD30 lymphoma",
        "Gardner syndrome / Garner syndrome",
        "gardner fibroma / garner fibroma",
        "Wegener's disease / Wegner disease",
        "morbus Kohler / morbus Kahler",
        "Meige syndrome / Meigs syndrome",
        "Frey's disease / Frei's disease",
        "Clark's nevus / Clarke nevus",
    ],
)
def test_different_diseases_with_like_names_never_merge(pair):
    assert decision(*pair.split(" / ")) != "merged"


def test_the_papers_rule_merges_what_the_safe_one_only_proposes():
    maps = {rule: merge_names(["hyperhidrosis"], ["hypohidrosis"], rule) for rule in RULES}
    # 11 letters match, of 13 and 12.
    assert maps["paper"].iloc[0].tolist() == ["hyperhidrosis", "hypohidrosis", 0.88, "merged"]
    assert maps["safe"].iloc[0].tolist() == ["hyperhidrosis", "hypohidrosis", 0.88, "proposed"]
    assert decision("abcdx", "abcdy", "paper") == "kept"  # exactly 0.8


def test_atlases_agree_on_a_name_that_the_reference_lacks():
    merges = merge_names(["haematoma", "hematoma"], ["acne"])
    assert merges["merged_into"].tolist() == ["haematoma"] * 2


@pytest.fixture
def atlases(tmp_path):
    (tmp_path / "atlas.csv").write_text("image,dx\na,Lymphoedema\nb,hyperhidrosis\nc,=1+1\n")
    (tmp_path / "reference.csv").write_text("name,images\nlymphedema,9\nhypohidrosis,4\n")
    return tmp_path / "atlas.csv", tmp_path / "reference.csv", tmp_path / "map.csv"


def test_the_command_writes_a_map_in_which_only_merged_rows_count(atlases):
    atlas, reference, out = atlases
    app = typer.Typer()
    app.command()(merge)
    arguments = [str(atlas), "--reference", str(reference), "--out", str(out)]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert out.read_text().startswith(HEADER + "'=1+1,'=1+1,")  # not a formula

    def labels():
        images = pa.table({"path": ["a.jpg", "b.jpg"], "image_id": ["a", "b"]})
        return read_cases(images, Tables(atlas, label_map=out))["label"].tolist()

    assert labels() == ["lymphedema", "hyperhidrosis"]
    out.write_text(out.read_text().replace("proposed", "Merged"))
    assert labels() == ["lymphedema", "hypohidrosis"]


def test_an_edited_map_is_never_overwritten(atlases):
    atlas, reference, out = atlases
    merge_labels(atlas, reference, out=out)
    merge_labels(atlas, reference, out=out, rule="paper")
    out.write_text(edited := out.read_text().replace("merged\n", "kept\n"))
    with pytest.raises(UserError, match="has been edited"):
        merge_labels(atlas, reference, out=out)
    assert out.read_text() == edited


def test_merges_are_followed_to_their_end(tmp_path):
    (tmp_path / "map.csv").write_text(HEADER + "a,B,,merged\nb,c,,merged\nc,C,,merged\n")
    assert list(map(LabelMap.read(tmp_path / "map.csv"), "abcd")) == ["C", "C", "C", "d"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "a,b,1,yes\n", "row 2: the decision must be"),
        (HEADER + "a,,1,merged\n", "row 2: a merged row needs both"),
        (HEADER + "a,b,1,merged\nA,c,1,merged\n", "row 3: 'A' is merged into two names"),
        (HEADER + "a,b,1,merged\nb,a,1,merged\n", "merged into each other"),
        ("image,dx\na,nv\n", "is no label map"),
    ],
)
def test_a_bad_map_is_refused(tmp_path, text, message):
    (tmp_path / "map.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        LabelMap.read(tmp_path / "map.csv")


def test_a_misspelt_name_in_a_map_is_named_beside_the_likely_one(tmp_path, capsys):
    (tmp_path / "map.csv").write_text("name,merged_into\nSptiz tumor,nv\nmole,nv\n")
    (tmp_path / "t.csv").write_text("image,dx\na,Spitz tumor\nb,mole\n")
    read_cases(listing("a.jpg b.jpg"), Tables(tmp_path / "t.csv", label_map=tmp_path / "map.csv"))
    said = capsys.readouterr().err
    assert (
        "1 name that no diagnosis or tag has: 'sptiz tumor' (did you mean 'Spitz tumor'?)" in said
    )

import io
import zipfile
from xml.sax.saxutils import escape

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dermray.errors import UserError
from dermray.tables.reading import read_table

CLEAN = "image,dx,age\n007,Behçet,45\n010,nevus,\n"
ROWS = [["007", "Behçet", "45"], ["010", "nevus", None]]


def cells(table):
    return table.astype(object).where(table.notna(), None).to_numpy().tolist()


def read(tmp_path, data, name="t.csv"):
    (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return read_table(tmp_path / name)


def workbook(merged="", **sheets):
    """The least that makes an xlsx file."""
    main = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    office = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    links = '<Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships">'

    def cell(value, at):
        if isinstance(value, str):
            return f'<c r="{at}" t="inlineStr"><is><t>{escape(value)}</t></is></c>'
        return f'<c r="{at}"><v>{value}</v></c>'

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as book:
        names = targets = ""
        for name, rows in sheets.items():
            names += f'<sheet name="{name}" sheetId="{len(names)}" r:id="{name}"/>'
            targets += f'<Relationship Id="{name}" Type="{office}/worksheet" '
            targets += f'Target="worksheets/{name}.xml"/>'
            data = ""
            for n, row in enumerate(rows, 1):
                cells = "".join(cell(v, f"{chr(65 + i)}{n}") for i, v in enumerate(row))
                data += f'<row r="{n}">{cells}</row>'
            merges = merged and f'<mergeCells><mergeCell ref="{merged}"/></mergeCells>'
            sheet = f'<worksheet xmlns="{main}"><sheetData>{data}</sheetData>{merges}</worksheet>'
            book.writestr(f"xl/worksheets/{name}.xml", sheet)
        index = f'<workbook xmlns="{main}" xmlns:r="{office}"><sheets>{names}</sheets></workbook>'
        book.writestr("xl/workbook.xml", index)
        book.writestr("xl/_rels/workbook.xml.rels", f"{links}{targets}</Relationships>")
        root = f'<Relationship Id="a" Type="{office}/officeDocument" Target="xl/workbook.xml"/>'
        book.writestr("_rels/.rels", f"{links}{root}</Relationships>")
    return buffer.getvalue()


SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bom": CLEAN.encode("utf-8-sig"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "excel unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "title rows": "Clinic export, March\n\n" + CLEAN,
    "padded title": "Clinic export,,\n,,\n" + CLEAN,
    "title with a known word": "Patient:,all\n" + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "stray spaces": CLEAN.replace(",", " ,\u00a0"),
    "spaces before quotes": 'image, "dx", age\n007, "Behçet", 45\n010, "nevus", NA\n',
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "short row": CLEAN.removesuffix(",\n"),
    "all quoted": '\ufeff"image","dx","age"\r"007","Behçet","45"\r"010","nevus",""',
    "pandas index": ",image,dx,age\n0,007,Behçet,45\n1,010,nevus,\n",
    "xlsx": workbook(
        notes=[["Exported in March"]],
        data=[["Export"], [], ["image", "dx", "age"], ["007", "Behçet", 45], ["010", "nevus"]],
    ),
    "json lines": '{"image": "007", "dx": "Beh\\u00e7et", "age": 45}\n\n'
    '{"image": "010", "dx": "nevus"}',
    "json list": '[{"image": "007", "more": {"dx": "Behçet", "age": 45}},\n'
    '{"image": "010", "more": {"dx": "nevus", "age": null}}]',
    "parquet": pd.DataFrame(
        {"image": ["007", "010"], "dx": ["Behçet", "nevus"], "age": [45.0, None]}
    ).to_parquet(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it_gives_the_clean_cells(tmp_path, form):
    table = read(tmp_path, SAVED[form])
    assert list(table) == ["image", "dx", "age"]
    assert cells(table) == ROWS


def test_a_little_chinese_in_utf8_is_not_taken_for_a_windows_encoding(tmp_path):
    assert cells(read(tmp_path, CLEAN.replace("Behçet", "沽盾勘矗")))[0][1] == "沽盾勘矗"


@pytest.mark.parametrize(
    "name",
    [
        "меланома".encode("cp1251"),
        "黑色素瘤".encode("gbk"),
        "łuszczyca".encode("cp1250"),
        "Sézary ".encode() + b"\xe9",
    ],
)
def test_another_code_page_is_refused_rather_than_garbled(tmp_path, name):
    with pytest.raises(UserError, match=r"line 3: the encoding .* CSV UTF-8"):
        read(tmp_path, b"image,dx\na,nv\nb," + name)


def test_western_accents_and_signs_are_not_taken_for_garbling(tmp_path):
    names = ["Größe 5 mm³", "infecção", "«\xa0Érythème\xa0»", "¿nevo?", "3 µm ±1°", "SÃO", "þýð"]
    assert read(tmp_path, "\n".join(["dx", *names]).encode("cp1252"))["dx"].tolist() == names


def test_commas_inside_cells_do_not_hide_the_semicolons(tmp_path):
    table = read(tmp_path, "Bild;Größe, mm\na,b,c;1,5\nd,e,f;2,5\n")
    assert cells(table) == [["a,b,c", "1,5"], ["d,e,f", "2,5"]]


def test_a_cell_merged_down_over_rows_holds_for_each(tmp_path):
    data = workbook("B2:B3", data=[["image", "patient"], ["a", 12], ["b"], ["c"]])
    assert cells(read(tmp_path, data)) == [["a", "12"], ["b", "12"], ["c", None]]


def test_rows_are_numbered_as_a_spreadsheet_shows_them(tmp_path):
    for title in ("Title", "Title,"):
        assert list(read(tmp_path, f"{title}\n\nimage,dx\na,nv\n\nb,mel\n").index) == [4, 6]


def test_a_folder_of_tables_is_one_table(tmp_path):
    for name in ("a.csv", "b.csv", "~$a.xlsx", "notes.txt"):
        (tmp_path / name).write_text(f"image\n{name}\n")
    assert cells(read_table(tmp_path)) == [["a.csv"], ["b.csv"]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "is empty"),
        ("image,dx\na,Melanoma, NOS\n", "row 2: more cells"),
        ("image,dx\n" + "a,nv\n" * 99 + "b,Melanoma, NOS\n", "row 101: more cells"),
        ('image,dx\na,"nv\nb,mel\n', "stray quote"),
        ('{"image": "a"}\n{"image": "b",}\n', "line 2: this is not JSON"),
        ('[{"image": "a"}, 3]', "JSON, but no table"),
        ("image,dx,dx\na,nv,mel\n", "two columns named 'dx'"),
        (b"\xff\xd8\xff\xe0\x00\x10JFIF\x00", "no CSV"),
        (b"PK\x03\x04 cut short", "no readable workbook"),
        (b"PAR1 cut short", "damaged Parquet"),
        (workbook(a=[["image", "dx"]], b=[["image", "dx"]]), r"several sheets .*\(a, b\)"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_bad_table_is_refused_with_its_name_and_the_cause(tmp_path, data, message):
    with pytest.raises(UserError, match=rf"t\.csv.*{message}"):
        read(tmp_path, data)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "rows",
    [
        ['a,nv,"5 mm', "b,mel,", 'c,nv,grew 1"'],
        ['a,nv,"5 mm', 'c,nv,grew 1"'],
        ['a,"5 mm,x', "b,mel", 'c,nv,grew 1"'],
        ['a,nv,"5 mm', 'b,mel,"red, flat"'],
        ['a,nv,"5 mm', 'b,mel,1" wide'],
        ['a,"nv,5 mm'],
    ],
)
def test_a_stray_quote_that_would_swallow_rows_is_refused_by_its_line(tmp_path, rows, ending):
    with pytest.raises(UserError, match=r"t\.csv, line 3: a stray quote at '\"(5 mm|nv)"):
        read(tmp_path, ending.join(["image,dx,note", 'y,nv,"fine"', *rows]))


def test_notes_of_several_lines_and_inch_marks_are_no_stray_quotes(tmp_path):
    note = "1,5 mm\nred, flat, scaly\nseen again"
    table = read(tmp_path, f'image,dx,note\na,nv,"{note}"\nb,mel,1" wide\nc,nv,grew 2"\n')
    assert table["note"].tolist() == [note, '1" wide', 'grew 2"']


@pytest.mark.parametrize(
    "rows",
    [
        [["ISIC_0000000", "benign"], ["ISIC_0000001", "malignant"]],
        [["3", "0.0"], ["12", "1.0"]],
        [["IMG1", "acne"], ["img2", "pinta"]],
        [["TRAIN", "photos/a.jpg", "acne"]],
        [["first", "acne"], ["second", "pinta"], ["third", "acne"]],
    ],
)
def test_a_table_without_a_header_keeps_its_first_row(tmp_path, rows):
    for data in ("\n".join(map(",".join, rows)), workbook(data=rows)):
        table = read(tmp_path, data)
        assert (cells(table), table.columns[0], table.index[0]) == (rows, "column 1", 1)


def test_a_hugging_face_parquet_gives_paths_and_class_names(tmp_path):
    photos = [{"bytes": b"1", "path": "a.jpg"}, {"bytes": b"2", "path": "b.jpg"}]
    about = '{"info": {"features": {"label": {"names": ["nv", "mel"], "_type": "ClassLabel"}}}}'
    table = pa.table({"image": photos, "label": [1, -1]}, metadata={"huggingface": about})
    pq.write_table(table, tmp_path / "t.parquet")
    assert cells(read_table(tmp_path / "t.parquet")) == [["a.jpg", "mel"], ["b.jpg", None]]


def test_a_missing_table_is_named(tmp_path):
    with pytest.raises(UserError, match=r"gone\.csv does not exist"):
        read_table(tmp_path / "gone.csv")


cell_text = st.text('ab0 ,;"\t|\né黑', min_size=1).map(str.strip).filter(bool)
# A cell that holds whole rows cannot be told from a stray quote.
cell_text = cell_text.filter(lambda text: "\n" not in text or not set(text) & set(",;\t"))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.lists(cell_text, min_size=3, max_size=3), min_size=1), st.sampled_from(",;\t"))
def test_any_cells_survive_any_delimiter(tmp_path_factory, rows, delimiter):
    text = pd.DataFrame(rows, columns=["image", "dx", "note"]).to_csv(sep=delimiter, index=False)
    assert cells(read(tmp_path_factory.mktemp("table"), text)) == rows

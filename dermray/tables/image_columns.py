"""Which columns of a table name its images, where their own names do not tell."""

import re

import pandas as pd

from dermray.errors import UserError
from dermray.tables.cells import list_items, without_exponents
from dermray.tables.headers import IMAGE_SUFFIX, numbered_columns
from dermray.tables.matching import file_stems
from dermray.tables.records import Records
from dermray.vocabulary import name_key

_SAMPLE = 1000  # rows


def find_image_columns(records: Records, files: pd.DataFrame) -> None:
    """Columns with unfamiliar names are the images' if they hold the images' names.

    An `id` of bare numbers may only count the rows, so it gives way to such a column.
    """
    roles, rows = records.layout.roles, records.rows
    taken = {column for columns in roles.values() for column in columns}
    free = [column for column in rows if column not in taken]
    numbers = _sample(rows[roles["image"][0]]) if "image" in roles else None
    if numbers is not None and not numbers.str.isdigit().all():
        first = roles["image"][0]
        roles["image"] += [
            column
            for column in free
            if _are_numbered(column, first) or _holds_other_photos(rows[[first, column]], files)
        ]
        return
    known = file_stems(files["path"])
    found = []
    for column in free:
        cells = _sample(rows[column])
        cells = cells[~cells.str.isdigit()]  # any count may equal a name such as 1.jpg
        if len(cells) and known.isin(file_stems(cells)).any():
            found.append(column)
    if numbers is not None and found and known.isin(numbers).any():
        stems = file_stems(rows[found[0]].iloc[numbers.index])
        if stems.tolist() != numbers.tolist():
            raise UserError(
                f"{records.name}: the image could be {roles['image'][0]!r} or {found[0]!r}. "
                "Choose with --column image=NAME."
            )
    elif len(found) == 1 or (found and _are_photos_of_one_lesion(rows[found])):
        roles["image"] = found
    elif free and list(rows) == numbered_columns(rows.shape[1]):
        roles["image"] = free[:1]


def image_names(records: Records) -> pd.Series:
    """Every image that the table names, with its row's position as the index."""
    columns = (records.rows[column] for column in records.layout.roles["image"])
    return pd.concat([_names_in(without_exponents(cells, records.name)) for cells in columns])


def _names_in(cells: pd.Series) -> pd.Series:
    names = cells.reset_index(drop=True).dropna()
    if (names.str.startswith("[") & names.str.endswith("]")).any():
        lists = names.map(lambda text: [text] if (items := list_items(text)) is None else items)
        return lists.explode().dropna().astype("str")
    if names.str.contains("[,;|]").any():  # `a.jpg; b.jpg`
        lines = names.str.replace(rf"(?i)({IMAGE_SUFFIX}) *[,;|] *", "\\1\n", regex=True)
        return lines.str.strip().str.split("\n").explode().astype("str")
    return names


def _sample(cells: pd.Series) -> pd.Series:
    positions = cells.notna().to_numpy().nonzero()[0][:_SAMPLE]
    names = _names_in(cells.take(positions))
    return names.set_axis(positions[names.index])


def _are_numbered(column: str, other: str) -> bool:
    """As `image_2` is beside `image`."""
    return re.sub(r"\d", "", name_key(column)) == name_key(other)


def _holds_other_photos(columns: pd.DataFrame, files: pd.DataFrame) -> bool:
    """Whether the second column names further images, as `dermoscopy` does beside `image`."""
    others = _sample(columns.iloc[:, 1])
    if others.empty or not others.str.contains(f"{IMAGE_SUFFIX}$", case=False).all():
        return False
    stems = file_stems(others)
    if stems.isin(file_stems(_names_in(columns.iloc[:, 0]))).any():
        return False
    return _are_photos_of_one_lesion(columns) and bool(file_stems(files["path"]).isin(stems).any())


def _are_photos_of_one_lesion(columns: pd.DataFrame) -> bool:
    """They hold file names, and none points to another row's photo, as `duplicate_of` would."""
    names = pd.concat([_names_in(columns[column]) for column in columns])
    are_files = names.str.contains(f"{IMAGE_SUFFIX}$", case=False).all()
    pairs = pd.DataFrame({"name": names.array, "row": names.index}).drop_duplicates()
    return bool(are_files and pairs["name"].is_unique)

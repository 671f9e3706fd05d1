"""`audit`: copies, leaks across a split, and labels that their neighbours contradict."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dermray.console import counted
from dermray.datasets import SPLITS
from dermray.datasets.folder_labels import read_folders
from dermray.datasets.groups import id_codes, lesion_codes, original_codes
from dermray.errors import UserError
from dermray.images.copies import Copies, find_copies
from dermray.model.membership import UNSEEN
from dermray.model.novelty import unit_length
from dermray.pipelines.audit.findings import Audit, Audited, Doubt, Link, Pair
from dermray.pipelines.audit.labels import VOTERS, contradictions
from dermray.pipelines.outputs import check_output_of
from dermray.pipelines.pages import render_page
from dermray.results import Results, open_results
from dermray.retrieval.intake import scored_cases, scored_rows
from dermray.storage.locations import Location
from dermray.storage.outputs import write_output
from dermray.tables.options import Tables
from dermray.vocabulary.diagnoses import display_name, narrower_label

Folder = str | os.PathLike[str] | Location | Results

_PICTURED = 60  # findings of each kind
_NEIGHBORS_PICTURED = 5
_SHOWN = ["path", "image_id", "side", "label", "lesion_id", "patient_id", "row"]


def audit(
    results: Folder,
    tables: Tables | None = None,
    *,
    against: Folder | None = None,
    report: str | os.PathLike[str] | None = None,
) -> Audit:
    """Check scored images for what would spoil a study.

    Args:
        against: the results of the other side of a split, such as the training set. Any model may
            have scored them. Without it, leaks are sought between the images' own splits.
        report: an HTML file to write, with the findings as pictures.
    """
    archives = [open_results(folder) for folder in (results, against) if folder is not None]
    if report:
        for archive in archives:
            check_output_of(archive, report, ".html", ".htm")
    if len(archives) == 2 and archives[0].folder == archives[1].folder:
        raise UserError(f"--against is {results} itself. Leave it out to compare its own splits.")
    cases, sides = _read_cases(archives, tables or Tables())
    ours = cases["row"].to_numpy() < len(archives[0])  # these come first
    files = cases["digest"].factorize()[0]
    originals = np.unique(files, return_index=True)[1]  # the first case of each file
    parts = _cells(archives, "thumbnail", cases["row"].to_numpy()[originals])
    copies = find_copies((data for part in parts for data in part.to_pylist()), len(originals))
    first, second = originals[copies.pairs].T
    later = np.flatnonzero((originals[files] != np.arange(len(cases))) & ours[originals[files]])

    judged = cases[ours & cases["label"].notna().to_numpy()].drop_duplicates(["digest", "label"])
    if archives[0].manifest.out_of_fold:
        judged = judged[:0]
    identified = cases[["lesion_id", "patient_id"]].notna().any(axis=1)
    kept = ours[first]
    found = Audit(
        images=int(ours.sum()),
        unreadable=len(archives[0]) - int(ours.sum()),
        labelled=len(judged),
        identified=int(identified[ours].sum()),
        sides=sides,
        identical=_pairs(cases, "identical", originals[files[later]], later),
        near_identical=_pairs(
            cases, "near-identical", first[kept], second[kept], copies.similarities[kept]
        ),
        leaks=_leaks(cases, files, copies),
        doubtful_labels=_doubts(archives[0], judged.reset_index(drop=True)),
        notes=list(_notes(archives[0], cases, judged, sides, identified)),
    )
    if report:
        write_output(report, _page(found, archives))
    return found


def _read_cases(archives: list[Results], tables: Tables) -> tuple[pd.DataFrame, list[str]]:
    """The cases of both archives, with each one's `side` and its `rank` among the sides."""
    names = [archive.folder.name for archive in archives]
    sources = names if len(set(names)) == len(names) else [str(a.folder) for a in archives]
    rows = pa.concat_tables(
        scored_rows(archive).append_column("source", pa.repeat(source, len(archive)))
        for archive, source in zip(archives, sources, strict=True)
    )
    if len(archives) == 1 and len(rows):
        named = read_folders(rows.select(["path"]).to_pandas().assign(source=None))["split"]
        if named.nunique() > 1:  # folders such as train/ and test/, which tables still overrule
            splits = pa.array(named, from_pandas=True).cast(pa.string())
            rows = rows.drop_columns("split").append_column("split", splits)
    described = scored_cases(rows, tables, archives[0].spec.classes)
    cases = described.select([*_SHOWN[:2], *_SHOWN[3:], "digest", "split"]).to_pandas()
    if len(archives) == 2:
        sides = ["against", "results"]
        cases["side"] = np.where(cases["row"] < len(archives[0]), "results", "against")
    else:
        present = set(cases["split"].dropna())
        sides = [name for name in (*SPLITS, UNSEEN) if name in present]
        sides += sorted(present.difference(sides))
        sides = sides if len(sides) > 1 else []
        cases["side"] = cases["split"].where(cases["split"].isin(sides))
    cases["rank"] = pd.Index(sides, dtype="str").get_indexer(cases["side"])
    cases["lesion"] = lesion_codes(cases["lesion_id"], cases["patient_id"])
    return cases, sides


def _cells(archives: Sequence[Results], column: str, rows: np.ndarray) -> Iterator[pa.ChunkedArray]:
    """A column's values in these ascending rows, from only the parts that hold them."""
    for archive in archives:
        yield from (found[column] for found in archive.scan_rows([column], rows))
        rows = rows[rows >= len(archive)] - len(archive)


def _on_disk(dtype: type, *shape: int) -> np.ndarray:
    """An array that need not fit in memory, in a file that has no name."""
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=(max(1, shape[0]), *shape[1:])))


def _leaks(cases: pd.DataFrame, files: np.ndarray, copies: Copies) -> list[Pair]:
    """Each image that has a relative on an earlier side, with the plainest such link."""
    links: dict[Link, np.ndarray] = {
        "identical": files,
        "near-identical": copies.groups[files],
        "same original": original_codes(cases["image_id"]),
        "same lesion": cases["lesion"].to_numpy(),
        "same patient": id_codes(cases["patient_id"]),
    }
    measured = dict(zip(map(frozenset, copies.pairs.tolist()), copies.similarities, strict=True))
    sided = pd.DataFrame({"case": np.arange(len(cases)), "rank": cases["rank"]}).query("rank >= 0")
    leaks, is_found = [], np.zeros(len(cases), bool)
    for link, keys in links.items():
        keyed = sided.assign(key=keys[sided["case"]]).query("key >= 0")
        earliest = keyed.sort_values("rank", kind="stable").drop_duplicates("key")
        matches = keyed.merge(earliest, on="key", suffixes=("", "_other"))
        matches = matches[(matches["rank"] > matches["rank_other"]) & ~is_found[matches["case"]]]
        is_found[matches["case"]] = True
        both = files[matches[["case", "case_other"]]].tolist()
        similarities = [measured.get(frozenset(pair)) for pair in both]
        leaks += _pairs(cases, link, matches["case"], matches["case_other"], similarities)
    return leaks


def _doubts(results: Results, judged: pd.DataFrame) -> list[Doubt]:
    if len(judged) <= VOTERS:
        return []
    vectors, done = _on_disk(np.float32, len(judged), results.spec.embedding_width), 0
    for cells in _cells([results], "embedding", judged["row"].to_numpy()):
        flat = pc.list_flatten(cells).to_numpy()
        vectors[done : done + len(cells)] = unit_length(flat.reshape(len(cells), -1))
        done += len(cells)
    found = sorted(contradictions(judged, vectors), key=lambda c: (-len(c.neighbors), c.distance))
    images = iter(_images(judged, [row for c in found for row in (c.row, *c.neighbors)]))
    doubts = []
    for contradiction in found:
        image, neighbors = next(images), [next(images) for _ in contradiction.neighbors]
        doubts.append(Doubt(image=image, suggested=str(neighbors[0].label), neighbors=neighbors))
    return doubts


def _images(cases: pd.DataFrame, places: Any) -> list[Audited]:
    return [
        Audited(**row) for row in pa.table(cases[_SHOWN].take(places)).select(_SHOWN).to_pylist()
    ]


def _pairs(
    cases: pd.DataFrame, link: Link, firsts: Any, seconds: Any, similarities: Any = None
) -> list[Pair]:
    lesions = cases["lesion"].to_numpy()
    scores = [None] * len(firsts) if similarities is None else similarities
    columns = _images(cases, firsts), _images(cases, seconds), lesions[firsts], lesions[seconds]
    return [
        Pair(
            link=link,
            first=a,
            second=b,
            similarity=score and round(score, 3),
            same_lesion=None if min(one, other) < 0 else bool(one == other),
            labels_conflict=bool(a.label and b.label and not narrower_label(a.label, b.label)),
        )
        for a, b, one, other, score in zip(*columns, scores, strict=True)
    ]


def _notes(
    results: Results,
    cases: pd.DataFrame,
    judged: pd.DataFrame,
    sides: list[str],
    identified: pd.Series,
) -> Iterator[str]:
    """What the audit could not check, so that no finding is not taken for no fault."""
    if not sides:
        yield "There is no split, so no leak was sought. Give --against, or a table with a split."
    elif unknown := int((~identified).sum()):
        yield (
            f"Without a lesion or patient id, other photos of the same lesion go unseen for "
            f"{counted(unknown, 'image')}. Give the ids with --metadata."
        )
    if results.manifest.out_of_fold:
        yield "No label was checked, as the embeddings come from several folds' models."
    elif len(judged) <= VOTERS:
        yield "No label was checked, as too few are recorded. Give them with --labels."
    elif results.spec.split_sha256 and (judged["split"] == SPLITS[0]).any():
        yield "A model learns its training labels, wrong ones too, so fewer of those are doubted."


def _page(found: Audit, archives: list[Results]) -> bytes:
    pairs = [found.leaks, found.identical, found.near_identical]
    images = [i for kind in pairs for pair in kind[:_PICTURED] for i in (pair.first, pair.second)]
    for doubt in found.doubtful_labels[:_PICTURED]:
        images += [doubt.image, *doubt.neighbors[:_NEIGHBORS_PICTURED]]
    rows = np.unique([image.row for image in images]).astype(int)
    thumbnails = [data for part in _cells(archives, "thumbnail", rows) for data in part.to_pylist()]
    return render_page(
        "audit.html",
        audit=found,
        names=[archive.folder.name for archive in archives],
        thumbnails=dict(zip(rows.tolist(), thumbnails, strict=True)),
        display_name=display_name,
        pictured=_PICTURED,
        neighbors_pictured=_NEIGHBORS_PICTURED,
        voters=VOTERS,
    )

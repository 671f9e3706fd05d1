"""The combined answer of each lesion in RESULTS, as `export` and `triage` give it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dermray.console import counted, warn
from dermray.datasets.cases import read_cases
from dermray.errors import UserError
from dermray.model.lesions import tags_on
from dermray.pipelines.lesions import Lesions, malignancies, number_lesions, read_matrix
from dermray.results import METADATA, Results
from dermray.results.filters import Where
from dermray.results.selection import matching_rows
from dermray.tables.options import KINDS, Tables


def chosen_rows(results: Results, where: Where, tables: Tables | None) -> np.ndarray:
    if not (chosen := matching_rows(results, where, tables)).any():
        raise UserError(f"No row of {results.folder} matches --where.")
    return chosen


def read_details(results: Results, tables: Tables | None) -> pd.DataFrame:
    """Each row's lesion and patient: from the tables, and where they have no cell, from RESULTS."""
    stored = results.read(["path", "image_id", "sha256", *METADATA.names])
    details = stored.drop_columns("image_id").to_pandas()
    if tables and any(tables.paths(kind) for kind in KINDS):
        described = ["age", "sex", "site"]
        cases = read_cases(stored.drop_columns(described), tables, listed_for=described)
        details[["lesion_id", "patient_id"]] = cases[["lesion_id", "patient_id"]]
        for name in described:
            details[name] = cases[name].where(cases[f"listed_{name}"], details[name])
    return details


@dataclass(frozen=True)
class LesionAnswers:
    results: Results
    photos: pd.DataFrame  # a row for each row of RESULTS
    lesions: Lesions
    kept: np.ndarray  # the lesions that have a chosen photo
    probabilities: np.ndarray  # (kept lesions, classes)

    @classmethod
    def read(cls, results: Results, tables: Tables | None, where: Where) -> Self:
        chosen = chosen_rows(results, where, tables)
        photos = read_details(results, tables)
        scored = np.asarray(pc.equal(results.read(["status"])["status"], "ok"))
        numbers = number_lesions(photos, scored)
        photos = photos.drop(columns="sha256").assign(
            _chosen=chosen, _scored=scored, _lesion=numbers, _row=np.arange(len(photos))
        )
        lesions = Lesions.gather(results, photos)
        kept = np.flatnonzero(lesions.count(chosen))
        columns = [f"prob_{name}" for name in results.spec.classes]
        probabilities = lesions.means(read_matrix(results, columns))[kept]
        return cls(results, photos, lesions, kept, probabilities)

    def warn_of_lone_photos(self) -> None:
        if lone := (self.photos["_chosen"] & self.photos["lesion_id"].isna()).sum():
            warn(
                f"No lesion id is known for {counted(lone, 'photo')}, so each counts as a lesion "
                "of its own. Give the ids with --metadata."
            )

    def of_photos(self, cells: pa.Array | pa.ChunkedArray) -> pa.Array:
        """A list for each lesion of its chosen photos' cells, the leading photo's first."""
        chosen, order = self.photos["_chosen"].to_numpy(), self.lesions.order
        offsets = np.r_[0, self.lesions.count(chosen)[self.kept].cumsum()]
        values = pa.chunked_array(cells).take(order[chosen[order]]).combine_chunks()
        return pa.ListArray.from_arrays(offsets, values)

    def table(self) -> pa.Table:
        """A row for each lesion, without each class's and tag's own number."""
        spec, probabilities = self.results.spec, self.probabilities
        about = self.lesions.described(self.photos[METADATA.names]).take(self.kept)
        table = pa.Table.from_pandas(about, METADATA, preserve_index=False)
        columns: dict[str, pa.Array] = dict(zip(table.column_names, table.columns, strict=True))
        if spec.classes:
            confidence = probabilities.max(axis=1)
            top = pa.array(probabilities.argmax(axis=1), mask=np.isnan(confidence))
            columns["label"] = pa.array(spec.classes).take(top)
            columns["confidence"] = pa.array(confidence, from_pandas=True)
        if (malignancy := malignancies(spec, probabilities)) is not None:
            columns["malignancy"] = pa.array(malignancy, from_pandas=True)
        paths = pa.chunked_array(pa.array(self.photos["path"])).cast(pa.string())
        return pa.table(columns | {"paths": self.of_photos(paths)})

    def numbers(self) -> dict[str, pa.Array]:
        """The tags, and a column for each class and tag, named as in RESULTS."""
        spec = self.results.spec
        names = [f"prob_{name}" for name in spec.classes]
        columns = dict(zip(names, self.probabilities.T, strict=True))
        if names := [f"tag_{name}" for name in spec.tags]:
            confidences = self.lesions.means(read_matrix(self.results, names))[self.kept]
            on = tags_on(confidences, spec)
            tags = pa.array(spec.tags).take(on.nonzero()[1])
            columns["tags"] = pa.ListArray.from_arrays(np.r_[0, on.sum(axis=1).cumsum()], tags)
            columns |= zip(names, confidences.T, strict=True)
        return {name: pa.array(cells, from_pandas=True) for name, cells in columns.items()}

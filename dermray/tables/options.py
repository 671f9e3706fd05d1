"""The tables that a command is given. Kept apart from their reader, which costs pandas."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike

from dermray.errors import UserError, suggestion
from dermray.vocabulary import load

TablePath = str | PathLike[str]
KINDS = ("labels", "tags", "metadata")
_TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (*_TEXT_SUFFIXES, ".parquet", ".xlsx", ".xlsm", ".xls")


@dataclass(frozen=True)
class Tables:
    """Tables about the images. Each is a CSV, TSV, JSON, xlsx or Parquet file, or a folder.

    Attributes:
        labels: diagnoses, as a column or one-hot. Their metadata is used too.
        tags: lesion tags, as yes/no columns or a delimited list.
        metadata: ids, age, sex and site. A diagnosis in one of these is never read.
        columns: the column for a role, where its name does not tell: `{"label": "histology"}`.
        label_map: a table from `merge_labels`, which renames diagnoses and tags.
    """

    labels: TablePath | Sequence[TablePath] = ()
    tags: TablePath | Sequence[TablePath] = ()
    metadata: TablePath | Sequence[TablePath] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    label_map: TablePath | None = None

    def __post_init__(self) -> None:
        for kind in KINDS:
            object.__setattr__(self, kind, self.paths(kind))
        object.__setattr__(self, "columns", {_role(r): n for r, n in self.columns.items()})

    def paths(self, kind: str) -> tuple[TablePath, ...]:
        given: TablePath | Sequence[TablePath] = getattr(self, kind) or ()
        return (given,) if isinstance(given, str) or not isinstance(given, Sequence) else (*given,)

    @property
    def has_rows(self) -> bool:
        """Whether any table describes images. A label map alone still renames folders."""
        return bool(self.labels or self.tags or self.metadata)


def _role(typed: str) -> str:
    role = typed.strip().lower().removesuffix("_id")
    role = {"diagnosis": "label", "path": "image"}.get(role, role)
    if role not in (roles := load("columns")["roles"]):
        raise UserError(f"--column has no role {typed!r}. {suggestion(role, roles)}")
    return role

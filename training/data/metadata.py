"""Learning the metadata encoding, and keeping the network from leaning on it wrongly."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import chi2_contingency
from scipy.stats.contingency import crosstab

from dermray.model.metadata import FIELDS, Field, MetadataEncoding, measurements
from dermray.model.views import View
from dermray.training.data.examples import UNLABELLED, Examples
from dermray.training.recipe import Recipe
from dermray.vocabulary.patient import Patient, site_lineage

_DROP_ALL = 0.25
_DROP_EACH = 0.2
_SIGNIFICANT = 1e-3


def fit_encoding(examples: Examples, recipe: Recipe) -> MetadataEncoding:
    rows = examples.rows("train")
    fields = [f for f in FIELDS if recipe.metadata and len(set(_known(examples, f))) > 1]
    sites = _common_sites(_known(examples, "site") if "site" in fields else [], recipe)
    ranges = []
    if recipe.geometry:
        photos = [examples.photos[row] for row in rows]
        extremes = View(recipe.min_scale, -1, -1), View(1, 1, 1)
        seen = np.array([measurements(p.size, p.gains, view) for p in photos for view in extremes])
        ranges = np.column_stack([seen.min(axis=0), seen.max(axis=0)]).tolist()
    return MetadataEncoding(
        fields=tuple(fields),
        sites=tuple(sorted(sites)),
        ranges=tuple(ranges),
    )


def _common_sites(sites: list[str], recipe: Recipe) -> list[str]:
    """A site with too few images counts towards the region around it."""
    counts, common = Counter(sites), []
    every = {name for site in counts for name in site_lineage(site)}
    for lineage in sorted(map(site_lineage, every), key=len, reverse=True):
        if counts[lineage[0]] >= recipe.min_site_images:
            common.append(lineage[0])
        elif len(lineage) > 1:
            counts[lineage[1]] += counts[lineage[0]]
    return common


def telling_blanks(examples: Examples, encoding: MetadataEncoding) -> list[Field]:
    """The fields whose being blank predicts the label, as when only biopsied cases have them."""
    rows = [row for row in examples.rows("train") if examples.labels[row] != UNLABELLED]

    def tells(field: Field) -> bool:
        blank = [getattr(examples.patients[row], field) is None for row in rows]
        return chi2_contingency(crosstab(blank, examples.labels[rows]).count).pvalue < _SIGNIFICANT

    return [field for field in encoding.fields if rows and tells(field)]


@dataclass(frozen=True)
class MetadataDropout:
    """Blanks fields at random, so that a photo without them still scores well.

    A telling blank is first filled from another image, after which only chance makes blanks.
    """

    fillers: dict[Field, list[Any]]

    @classmethod
    def of(cls, examples: Examples, encoding: MetadataEncoding) -> "MetadataDropout":
        return cls({field: _known(examples, field) for field in telling_blanks(examples, encoding)})

    def __call__(self, patient: Patient, random: np.random.Generator) -> Patient:
        if random.random() < _DROP_ALL:
            return Patient()
        values: dict[str, Any] = {}
        for field in FIELDS:
            value = getattr(patient, field)
            if value is None and (fillers := self.fillers.get(field)):
                value = fillers[random.integers(len(fillers))]
            values[field] = None if random.random() < _DROP_EACH else value
        return Patient(**values)


def _known(examples: Examples, field: Field) -> list[Any]:
    values = (getattr(examples.patients[row], field) for row in examples.rows("train"))
    return [value for value in values if value is not None]

"""Any run of adds, prunes and erasures leaves what a dictionary and brute force would give."""

import shutil
import tempfile
from dataclasses import dataclass
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from dermray import add_to_index, build_index, open_index, remove_from_index
from dermray.retrieval import draft, nearest
from tests.retrieval.archive import Archive, thumbnail_of

WIDTH = 6
SEEDS = st.integers(0, 10_000)
FILTERS = {
    "label=mel": lambda case: case.label == "mel",
    "label=df": lambda case: case.label == "df",
    "site=face": lambda case: case.site in ("face", "nose"),
    "age=30-50": lambda case: 30 <= case.age <= 50,
}


@dataclass
class Case:
    vector: np.ndarray
    lesion: str
    patient: str
    label: str
    site: str
    age: int


class IndexAndDictionary(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.archive = Archive(tempfile.mkdtemp(), WIDTH)
        self.index = self.archive.folder / "index"
        self.scored, self.erased, self.made = {}, set(), 0

    def teardown(self):
        shutil.rmtree(self.archive.folder.path)

    @property
    def held(self):
        scored = self.scored.items()
        return {name: c for name, c in scored if not {name, c.lesion, c.patient} & self.erased}

    def score(self, count, seed):
        random, new = np.random.default_rng(seed), {}
        for number in range(self.made, self.made + count):
            lesion = random.integers(90)
            new[f"n{number}"] = Case(
                vector=np.random.default_rng(number).normal(size=WIDTH),
                lesion=f"L{lesion}",
                patient=f"P{lesion // 3}",
                label=random.choice(["nv", "mel", "df"], p=[0.6, 0.37, 0.03]),
                site=random.choice(["face", "nose", "back"]),
                age=random.integers(20, 70),
            )
        self.made += count
        self.scored |= new
        self.archive.score(list(new), [case.vector for case in new.values()])
        return self.tables(new)

    def tables(self, cases):
        fields = ("lesion", "patient", "label", "site", "age")
        columns = {field: [getattr(case, field) for case in cases.values()] for field in fields}
        return self.archive.tables(list(cases), **columns)

    @initialize(
        count=st.sampled_from([5, 60, 120]), metric=st.sampled_from(["cosine", "euclidean"])
    )
    def build(self, count, metric):
        self.metric = metric
        build_index(self.archive.results, self.index, self.score(count, 0), metric=metric)

    @rule(count=st.sampled_from([1, 4, 25, 70]), seed=SEEDS)
    def add(self, count, seed):
        add_to_index(self.index, self.archive.results, self.score(count, seed))
        self.search(seed, 5, [], False, True)

    @precondition(lambda self: self.held)
    @rule(seed=SEEDS)
    def prune_and_relabel(self, seed):
        names = np.random.default_rng(seed).permutation(list(self.held)).tolist()
        self.archive.prune(names[1:9])
        for name in names[1:9]:
            del self.scored[name]
        self.scored[names[0]].label = "df"
        add_to_index(self.index, self.archive.results, self.tables({names[0]: self.held[names[0]]}))
        self.search(seed, 5, ["label=df"], False, True)

    @precondition(lambda self: self.held)
    @rule(kind=st.sampled_from(["images", "lesions", "patients"]), seed=SEEDS)
    def remove(self, kind, seed):
        name, case = list(self.held.items())[seed % len(self.held)]
        chosen = {"images": name, "lesions": case.lesion, "patients": case.patient}[kind]
        remove_from_index(self.index, **{kind: chosen})
        self.erased.add(chosen)
        self.search(seed, 1000, [], False, False)

    @rule(
        seed=SEEDS,
        k=st.sampled_from([1, 5, 20]),
        where=st.lists(st.sampled_from(list(FILTERS)), max_size=2, unique_by=lambda text: text[:3]),
        has_patient=st.booleans(),
        distinct=st.booleans(),
    )
    def search(self, seed, k, where, has_patient, distinct):
        query = np.random.default_rng([seed, 1]).normal(size=WIDTH)
        patient = f"P{seed % 30}" if has_patient else None
        expected = {}
        for name, case in sorted(self.held.items(), key=lambda item: self.distance(query, item[1])):
            if case.patient != patient and all(FILTERS[text](case) for text in where):
                expected.setdefault(case.lesion if distinct else name, name)
        index = open_index(self.index)
        (found,) = index.search([query], k, where=where, patient_ids=[patient], distinct=distinct)
        assert len(index) == len(self.held)
        assert [neighbor.image_id for neighbor in found] == list(expected.values())[:k]
        for neighbor in found:
            case = self.scored[neighbor.image_id]
            assert neighbor.distance == pytest.approx(self.distance(query, case), abs=1e-5)
            assert (neighbor.label, neighbor.age) == (case.label, case.age)
            assert index.thumbnail(neighbor) == thumbnail_of(neighbor.image_id)

    def distance(self, query, case):
        if self.metric == "euclidean":
            return np.linalg.norm(query - case.vector)
        return 1 - query @ case.vector / np.linalg.norm(query) / np.linalg.norm(case.vector)


@pytest.mark.slow
@pytest.mark.parametrize("exact_cases", [10_000, 64], ids=["exact", "compressed"])
def test_an_index_agrees_with_brute_force(monkeypatch, exact_cases):
    monkeypatch.setattr(draft, "SEGMENT_ROWS", 16)
    monkeypatch.setattr(nearest, "EXACT_VALUES", exact_cases * WIDTH)
    # Every list is scanned, so that any difference is a fault and not the luck of an approximation.
    thorough = nearest.Tuning(probes=1000, depth=4, recall=1)
    monkeypatch.setattr(draft, "tune", tune := Mock(return_value=thorough))
    options = settings(
        max_examples=12,
        stateful_step_count=12,
        deadline=None,
        derandomize=True,
        database=None,
        phases=[Phase.generate],  # shrinking a failure would go on in silence for minutes
        suppress_health_check=[HealthCheck.too_slow],
    )
    run_state_machine_as_test(IndexAndDictionary, settings=options)
    assert tune.called == (exact_cases == 64)

from unittest.mock import Mock

import faiss
import numpy as np
import pytest

from dermray import UserError, add_to_index, build_index, open_index, remove_from_index
from dermray.retrieval import draft, nearest, vectors
from dermray.retrieval.compressed import Codes
from tests.retrieval.archive import Archive

WIDTH, LIMIT = 48, 800


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(nearest, "EXACT_VALUES", LIMIT * WIDTH)
    monkeypatch.setattr(nearest, "_TUNING_QUERIES", 150)
    monkeypatch.setattr(draft, "SEGMENT_ROWS", 500)


def draw(count, seed):
    """Points round ten centres, with a few strong axes as trained features have."""
    centres = np.random.default_rng(0).normal(size=(10, WIDTH))
    random = np.random.default_rng(seed)
    clusters = random.integers(10, size=count)
    points = centres[clusters] + random.normal(size=(count, WIDTH)) * 0.93 ** np.arange(WIDTH)
    return points.astype(np.float32), clusters


def score(archive, points, first=0):
    return archive.score([f"n{n}" for n in range(first, first + len(points))], points).results


def recall(index, points, queries, rows=None, **options):
    rows = np.arange(len(points)) if rows is None else rows
    truth = rows[np.linalg.norm(points[rows] - queries[:, None], axis=2).argsort()[:, :10]]
    found = [[int(n.image_id[1:]) for n in each] for each in index.search(queries, 10, **options)]
    assert all(len(each) == 10 and np.isin(each, rows).all() for each in found)
    return np.mean([np.isin(true, each).mean() for true, each in zip(truth, found, strict=True)])


@pytest.mark.slow
def test_an_index_changes_type_as_it_grows_and_shrinks(tmp_path):
    (points, _), (queries, _) = draw(2600, 1), draw(100, 2)
    archive, folder = Archive(tmp_path, WIDTH), tmp_path / "index"
    build_index(score(archive, points[:LIMIT]), folder, metric="euclidean")
    assert (open_index(folder).manifest.compression, open_index(folder).recall) == (None, 1)
    states = {}
    for start, stop in [(800, 1000), (1000, 1050), (1050, 1200), (1200, 2600)]:
        add_to_index(folder, score(archive, points[start:stop], start))
        index = open_index(folder)
        assert recall(index, points[:stop], queries) >= 0.98
        assert index.recall >= 0.97
        states[stop] = index.manifest.compression
    assert states[1050] == states[1000]  # a few new cases are searched exactly
    assert (states[1200].rows, states[1200].train_at) == (1200, states[1000].train_at)
    assert states[2600].train_at == 5200
    archive.prune([f"n{n}" for n in range(500, 2600)])
    add_to_index(folder, archive.results)
    assert recall(open_index(folder), points[:500], queries) == 1
    assert not list(folder.glob("codes-*"))


@pytest.mark.slow
def test_an_add_reads_no_old_vectors_and_a_large_prune_tunes_again(tmp_path, monkeypatch):
    points, _ = draw(1320, 1)
    archive, folder = Archive(tmp_path, WIDTH), tmp_path / "index"
    build_index(score(archive, points[:1200]), folder, metric="euclidean")
    monkeypatch.setattr(draft, "tune", tune := Mock(wraps=draft.tune))
    (old,) = folder.glob("_segments/*.vectors")
    old.rename(tmp_path / "aside")  # from S3, reading it would mean downloading it
    add_to_index(folder, score(archive, points[1200:], 1200))
    (tmp_path / "aside").rename(old)
    assert (open_index(folder).manifest.compression.rows, tune.call_count) == (1320, 0)
    for first, calls in [(0, 0), (100, 1)]:  # due once 300 have come or gone
        archive.prune([f"n{n}" for n in range(first, first + 100)])
        add_to_index(folder, archive.results)
        assert tune.call_count == calls
    assert recall(open_index(folder), points, draw(100, 2)[0], np.arange(200, 1320)) >= 0.98


@pytest.mark.slow
def test_filters_find_their_nearest_however_rare_or_far(tmp_path):
    (points, clusters), (queries, _) = draw(4000, 1), draw(100, 2)
    archive, ages = Archive(tmp_path, WIDTH), np.where(np.arange(4000) % 400, 50, 5)
    score(archive, points)
    tables = archive.tables(
        [f"n{n}" for n in range(4000)], label=[f"c{c}" for c in clusters], age=ages
    )
    build_index(archive.results, tmp_path / "index", tables, metric="euclidean")
    index = open_index(tmp_path / "index")
    assert recall(index, points, queries, np.flatnonzero(ages == 5), where="age=5") == 1
    assert recall(index, points, queries, np.flatnonzero(clusters == 3), where="label=c3") >= 0.97
    assert [len(found) for found in index.search(queries[:2], 900)] == [900, 900]


@pytest.mark.slow
def test_vectors_without_structure_are_still_found(tmp_path):
    points = np.random.default_rng(0).normal(size=(2100, 256)).astype(np.float32)
    build_index(score(Archive(tmp_path, 256), points[:2000]), tmp_path / "i", metric="euclidean")
    assert recall(open_index(tmp_path / "i"), points[:2000], points[2000:]) >= 0.98


@pytest.mark.slow
def test_a_compressed_index_is_erased_from_and_reopened_anywhere(place, tmp_path):
    points, _ = draw(1000, 1)
    build_index(score(Archive(tmp_path / "archive", WIDTH), points), place, metric="euclidean")
    remove_from_index(place, images=["n3", "n999"])
    rows = np.setdiff1d(np.arange(1000), [3, 999])
    index = open_index(place)
    assert recall(index, points, points[[3, 999]], rows) >= 0.9
    (place / index.manifest.compression.file).write_bytes(b"cut short")
    with pytest.raises(UserError, match=r"faiss is missing or damaged"):
        open_index(place)


def test_erased_codes_leave_no_trace(tmp_path):
    points, keys = draw(300, 1)[0], np.arange(300)
    erased = Codes.train(vectors.Vectors([points], WIDTH))
    never_held = Codes(faiss.clone_index(erased._index))
    erased.add(points, keys)
    erased.remove(keys[200:])
    never_held.add(points[:200], keys[:200])
    assert (faiss.serialize_index(erased._index) == faiss.serialize_index(never_held._index)).all()


@pytest.mark.skipif(not vectors.has_gpu(), reason="FAISS sees no GPU")
def test_the_gpu_gives_the_cpus_answers(tmp_path, monkeypatch):
    (points, clusters), (queries, _) = draw(LIMIT, 1), draw(200, 2)
    search = nearest.Nearest(vectors.Vectors(np.split(points, 2), WIDTH), np.arange(LIMIT))
    on_gpu = search.search(queries, 10, search.subset(clusters < 5))
    monkeypatch.setattr(vectors, "has_gpu", lambda: False)
    np.testing.assert_array_equal(on_gpu, search.search(queries, 10, search.subset(clusters < 5)))

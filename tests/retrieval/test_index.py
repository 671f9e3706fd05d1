import shutil
import threading

import numpy as np
import pytest

from dermray import UserError, add_to_index, build_index, open_index, remove_from_index
from tests.retrieval.archive import Archive, sha256_of, thumbnail_of


def on_circle(*degrees, length=1.0):
    angles = np.radians(degrees)
    return length * np.column_stack([np.cos(angles), np.sin(angles)])


def ids(neighbors):
    return [neighbor.image_id for neighbor in neighbors]


NAMES = list("abcdef")
RECORDED = {
    "label": ["mel", "mel", "nv", "nv", "bcc", None],
    "dx_type": ["histo", "histo", "follow_up", "consensus", "histo", None],
    "lesion_id": ["L1", "L1", "L2", "L3", "L4", None],
    "patient_id": ["P1", "P1", "P1", "P2", "P3", None],
    "age": [70, 70, 70, 35, 55, None],
    "sex": ["F", "F", "F", "M", "M", None],
    "site": ["back", "back", "face", "nose", "hand", None],
    "tags": ["scale;ulcer", "scale", None, "papule", "ulcer", None],
}
EAST = on_circle(0)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    archive = Archive(tmp_path_factory.mktemp("archive"), width=2)
    archive.score(NAMES, on_circle(10, 20, 30, 60, 90, 180, length=3))
    build_index(archive.results, archive.folder / "index", archive.tables(NAMES, **RECORDED))
    return archive


@pytest.fixture(scope="module")
def index(archive):
    return open_index(archive.folder / "index")


def test_a_neighbour_carries_its_records_and_thumbnail(index):
    (nearest,) = index.search(on_circle(65), 1)[0]
    assert nearest.distance == pytest.approx(1 - np.cos(np.radians(5)), abs=1e-6)
    assert (nearest.image_id, nearest.path, nearest.label) == ("d", "d.jpg", "nv")
    assert nearest.confirmation == "single image expert consensus"
    assert (nearest.tags, nearest.malignant) == (["papule"], False)
    assert (nearest.age, nearest.sex, nearest.site) == (35, "male", "nose")
    assert index.thumbnail(nearest) == thumbnail_of("d")


def test_a_predicted_label_is_never_shown_as_recorded(index):
    (nearest,) = index.search(on_circle(180), 1)[0]
    assert (nearest.image_id, nearest.label, nearest.tags) == ("f", None, [])
    assert index.vote([nearest]) is None


def test_euclidean_distance_takes_length_into_account(tmp_path):
    archive = Archive(tmp_path, width=2).score(["long", "short"], [[10, 0], [1, 1]])
    for metric, order, distance in [("cosine", "long", 0), ("euclidean", "short", 1)]:
        build_index(archive.results, tmp_path / metric, metric=metric)
        nearest = open_index(tmp_path / metric).search([[1, 0]], 1)[0][0]
        assert (nearest.image_id, nearest.distance) == (order, pytest.approx(distance))


def test_neighbours_are_distinct_lesions_unless_asked_otherwise(index):
    assert ids(index.search(EAST, 3)[0]) == ["a", "c", "d"]
    assert ids(index.search(EAST, 3, distinct=False)[0]) == ["a", "b", "c"]
    assert ids(index.search(EAST, 100)[0]) == ["a", "c", "d", "e", "f"]


def test_each_query_leaves_out_its_own_lesion_or_patient(index):
    found = index.search(
        on_circle(0, 0, 0), 2, lesion_ids=["l1", None, None], patient_ids=[None, "P1", None]
    )
    assert [ids(neighbors) for neighbors in found] == [["c", "d"], ["d", "e"], ["a", "c"]]


def test_an_indexed_image_leaves_out_its_patient_without_being_told(index):
    assert ids(index.search(EAST, 2, sha256s=[sha256_of("b")])[0]) == ["d", "e"]
    assert ids(index.search(on_circle(180), 1, sha256s=[sha256_of("f")])[0]) == ["e"]


def test_two_patients_lesion_1_are_two_lesions(tmp_path):
    archive = Archive(tmp_path, width=2)
    archive.score(["a", "b"], on_circle(1, 2), lesion_id=["1", "1"], patient_id=["x", "y"])
    build_index(archive.results, tmp_path / "index")
    index = open_index(tmp_path / "index")
    assert ids(index.search(EAST, 2)[0]) == ["a", "b"]
    assert ids(index.search(EAST, 2, lesion_ids=["1"], patient_ids=["x"])[0]) == ["b"]
    assert ids(index.search(EAST, 2, lesion_ids=["1"])[0]) == []
    from_pandas = index.search(on_circle(0, 0), 2, lesion_ids=np.array([1, np.nan]))
    assert list(map(ids, from_pandas)) == [[], ["a", "b"]]


def test_k_is_filled_behind_hundreds_of_the_patients_own_photos(tmp_path):
    names = [f"own{n}" for n in range(300)] + ["x", "y"]
    archive = Archive(tmp_path, width=2)
    archive.score(names, on_circle(*np.linspace(0, 90, 302)), patient_id=["me"] * 300 + ["x", "y"])
    build_index(archive.results, tmp_path / "index")
    assert ids(open_index(tmp_path / "index").search(EAST, 2, patient_ids=["me"])[0]) == ["x", "y"]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("site=face", "cd"),
        ("site=Head and neck", "cd"),
        ("site=nose", "d"),
        ("site=foot", ""),
        ("label=Melanoma", "ab"),
        ("dx=MEL, bcc", "abe"),
        (["label=mel", "label=bcc"], "abe"),
        ("malignant=no", "cd"),
        ("sex=m", "de"),
        ("age=35", "d"),
        ("age=35-55", "de"),
        ("age=55+", "abce"),
        ("age=0-40,60+", "abcd"),
        (["age>35", "age<70"], "e"),
        ("age=>=55", "abce"),
        ("tag=Ulcer", "ae"),
        ("confirmation=histopathology", "abe"),
        ("patient=p1", "abc"),
        ("lesion=L2, l3", "cd"),
        ({"label": ["mel", "nv"], "sex": "male"}, "d"),
        ({"malignant": True, "age": 70}, "ab"),
    ],
)
def test_filters_mean_what_a_person_means(index, where, expected):
    assert ids(index.search(EAST, 10, where=where, distinct=False)[0]) == list(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "site"}, "COLUMN=VALUE"),
        ({"where": "sight=face"}, "Did you mean 'site'"),
        ({"where": "key=1"}, "Cannot filter on 'key'"),
        ({"where": "site=fase"}, "Did you mean 'face'"),
        ({"where": "tag=scal"}, "Did you mean 'scale'"),
        ({"where": "label=guess"}, "No case has label 'guess'"),
        ({"where": "age=60-40"}, "not an age or a range"),
        ({"where": "site>face"}, "Only numbers and dates"),
        ({"where": "malignant=maybe"}, "yes or no"),
        ({"k": 0}, "from 1 to 1,000"),
        ({"k": 1001}, "from 1 to 1,000"),
        ({"lesion_ids": "L"}, "Give a list"),
        ({"embeddings": [[1, 2, 3]]}, r"shape \(queries, 2\)"),
        ({"embeddings": [[1, np.nan]]}, "NaN"),
    ],
)
def test_a_bad_query_is_told_what_is_wrong(index, options, message):
    with pytest.raises(UserError, match=message):
        index.search(**{"embeddings": EAST} | options)


def test_choices_list_what_is_recorded(index):
    assert index.choices["label"] == ["bcc", "mel", "nv"]
    assert index.choices["tags"] == ["papule", "scale", "ulcer"]
    assert index.choices["age"] == ["0-29", "30-49", "50-69", "70+"]
    assert "source" not in index.choices


def test_the_vote_allows_for_how_common_each_diagnosis_is(index):
    vote = index.vote(index.search(on_circle(80), 3)[0])  # the only bcc, and both nevi
    assert (vote.label, vote.counts) == ("bcc", {"bcc": 1, "nv": 2})
    assert vote.shares == {"bcc": 0.5, "nv": 0.5}


def test_choices_tags_and_the_vote_span_segments(tmp_path):
    archive = Archive(tmp_path, width=2).score(["blank"], on_circle(1))
    build_index(archive.results, tmp_path / "index")
    for angle, (name, label, tags) in enumerate(
        [("a", "nv", "scale"), ("b", "mel", "ulcer;crust"), ("c", "nv", "crust")], 2
    ):
        tables = archive.tables([name], label=[label], tags=[tags])
        add_to_index(tmp_path / "index", archive.score([name], on_circle(angle)).results, tables)
    index = open_index(tmp_path / "index")
    assert (index.choices["label"], index.label_counts) == (["mel", "nv"], {"nv": 2, "mel": 1})
    assert "age" not in index.choices
    assert ids(index.search(EAST, where="tag=crust")[0]) == ["b", "c"]
    assert index.vote(index.search(EAST, 3)[0]).shares == pytest.approx({"mel": 2 / 3, "nv": 1 / 3})


def test_a_query_from_another_model_is_refused(index, archive, tmp_path):
    index.require_model(archive.spec.model_copy(update={"classes": ("recalibrated",)}))
    with pytest.raises(UserError, match="another model"):
        index.require_model(Archive(tmp_path, width=2, model="other").spec)


def test_an_index_can_move_without_its_results_or_model(tmp_path):
    archive = Archive(tmp_path / "old", width=2).score(["a"], EAST)
    build_index(archive.results, archive.folder / "index")
    shutil.move(tmp_path / "old" / "index", tmp_path / "new")
    shutil.rmtree(tmp_path / "old")
    index = open_index(tmp_path / "new")
    assert ids(index.search(EAST)[0]) == ["a"]
    assert index.model.read("model.json") == archive.spec.model_dump_json(indent=1).encode()


def test_an_open_index_outlives_its_files(place, tmp_path):
    archive = Archive(tmp_path / "archive", width=2).score(["a", "b"], on_circle(1, 2))
    build_index(archive.results, place)
    index = open_index(place)
    assert index.latest() is index
    remove_from_index(place, images="a")
    first, second = index.search(EAST)[0]
    assert ids([first, second]) == ["a", "b"]
    assert index.thumbnail(second) == thumbnail_of("b")
    newer = index.latest()
    assert newer.version != index.version
    assert ids(newer.search(EAST)[0]) == ["b"]
    assert newer.thumbnail(first) is None


def test_readers_see_whole_commits_while_a_writer_works(tmp_path):
    names = [f"n{n}" for n in range(12)]
    archive = Archive(tmp_path, width=2).score(names, on_circle(*range(12)))
    build_index(archive.results, tmp_path / "index")
    writer = threading.Thread(
        target=lambda: [remove_from_index(tmp_path / "index", images=name) for name in names[:-1]]
    )
    writer.start()
    while writer.is_alive():
        index = open_index(tmp_path / "index")
        assert ids(index.search(EAST, 12)[0]) == names[-len(index) :]
    assert len(open_index(tmp_path / "index")) == 1


def test_an_emptied_index_answers_with_nothing_and_can_fill_again(tmp_path):
    archive = Archive(tmp_path, width=2).score(["a"], EAST)
    build_index(archive.results, tmp_path / "index")
    remove_from_index(tmp_path / "index", images="a")
    assert open_index(tmp_path / "index").search(EAST, where="age=40-60") == [[]]
    assert add_to_index(tmp_path / "index", archive.score(["b"], EAST).results).cases == 1


@pytest.mark.parametrize("ending", [".arrow", ".vectors", ".thumbnails"])
@pytest.mark.parametrize("harm", [lambda file: file.unlink(), lambda file: file.write_bytes(b"x")])
def test_a_badly_copied_index_names_the_file(archive, tmp_path, ending, harm):
    shutil.copytree((archive.folder / "index").path, tmp_path / "copy")
    harm(file := next((tmp_path / "copy").rglob(f"*{ending}")))
    with pytest.raises(UserError, match=f"{file.name} is missing or damaged"):
        open_index(tmp_path / "copy")


def test_a_folder_that_is_no_index_is_refused(archive, tmp_path):
    with pytest.raises(UserError, match="holds no index"):
        open_index(tmp_path)
    with pytest.raises(UserError, match="holds dermray-results, not dermray-index"):
        open_index(archive.results)

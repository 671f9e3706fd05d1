"""Whatever befalls an archive, no photo gets another's details, none is lost, and none that was
erased is stored. Dictionaries are the truth.

After an interruption either the old value or the new is right, so they hold sets of right values.
`DERMRAY_SOAK_MINUTES=30` goes on with further seeds for that long.
"""

import itertools
import os
import shutil
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import dermray
from dermray.model.predictor import Predictor
from dermray.pipelines.scoring import score as scoring
from dermray.results import heatmap_stem, open_results
from dermray.storage.locations import Location
from tests.clinic import Clinic, hash_of, photo, stored_bytes

PICK = st.integers(0, 99)
SOME = st.lists(PICK, max_size=3)
KILL_AFTER = st.sampled_from(
    [None] * 8 + [0, 1, 1, 2, 2, 3, 4, 5, 6, 8, 11, 15]
)  # writes, deletions
FOLDERS = st.sampled_from(["", "visits/", "share/"])
OUT = "not in the index"
DONE = Counter()


class Killed(BaseException):
    pass


def patient_of(number):
    return f"patient-{number // 2:03}"


def bytes_of(number):
    return photo(number, side=24 + 4 * (number % 3 == 0))


def heatmaps(paths):
    return {heatmap_stem(path) + ending for path in paths for ending in (".jpg", ".npy")}


class NightlyLife(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.clinic = Clinic(Path(tempfile.mkdtemp()))
        self.names, self.photos = itertools.count(), {}  # each photo's number, by its hash
        self.files = {}  # the number of the photo at each path, whether it is hidden or not
        self.emptied, self.share_is_away = set(), False
        self.settled = set()  # paths that were scored with the photo that they hold now
        self.fresh = set()  # those that the last run scored whole, and that are untouched since
        self.patients, self.ages = (defaultdict(lambda: {None}) for _ in range(2))
        self.labels = defaultdict(lambda: {OUT})
        self.erased_patients, self.perhaps_erased = set(), set()
        self.erased = {self.clinic.results: set(), self.clinic.index: set()}
        self.traces = defaultdict(set)  # bytes that were seen to be stored about each photo

    def teardown(self):
        shutil.rmtree(self.clinic.folder)

    @initialize(as_link=st.booleans(), one_time=st.booleans())
    def start(self, as_link, one_time):
        DONE["example"] += 1
        self.as_link, self.one_time = as_link, one_time
        self.server = self.clinic.folder / "server" if as_link else self.clinic.photos / "share"
        self.clinic.put("anchor.bmp", 9999)  # so that the source and the index are never empty
        self.server.mkdir()
        if as_link:
            (self.clinic.photos / "share").symlink_to(self.server)
        for folder in ("", "visits/", "share/", "share/"):
            self.add(folder)
        self.score([0, 1, 2], 40, False, None)
        self.clinic.build("image,diagnosis,consent\nanchor.bmp,nevus,yes\n", where="consent=yes")
        self.index_add([0, 1, 2], "melanoma", "yes", None)
        self.replace(3, False)  # a brief run would seldom meet these two by chance
        self.night(True, [], None)
        self.hide_or_restore_the_share()

    # What happens to the files

    @property
    def visible(self):
        away = ("share/",) if self.share_is_away else ()
        return [p for p in self.files if p not in self.emptied and not p.startswith(away)]

    def chosen(self, picks, paths=None):
        paths = sorted(self.visible if paths is None else paths)
        return sorted({paths[pick % len(paths)] for pick in picks if paths})

    def new_path(self, folder):
        folder = "" if folder == "share/" and self.share_is_away else folder
        return f"{folder}img{next(self.names)}.bmp"

    def new_photo(self):
        number = len(self.photos)
        self.photos[hash_of(bytes_of(number))] = number
        return number

    def holds(self, path, number):
        for paths in (self.settled, self.fresh, self.emptied):
            paths.discard(path)
        if number is None:
            del self.files[path]
        else:
            self.files[path] = number

    def write(self, path, number):
        self.stamp(self.clinic.put(path, bytes_of(number)))
        self.holds(path, number)

    def stamp(self, file):
        """Each file has a time of its own or, as out of some zips, all have the same."""
        os.utime(file, (moment := 1 if self.one_time else next(self.names), moment))

    @rule(folder=FOLDERS)
    def add(self, folder):
        self.write(self.new_path(folder), self.new_photo())

    @rule(pick=PICK, an_emptied_one=st.booleans())
    def replace(self, pick, an_emptied_one):
        for path in self.chosen([pick], self.reachable_emptied if an_emptied_one else None):
            self.write(path, self.new_photo())

    @rule(pick=PICK, folder=FOLDERS)
    def copy(self, pick, folder):
        for path in self.chosen([pick]):
            self.write(self.new_path(folder), self.files[path])

    @rule(pick=PICK, folder=FOLDERS)
    def move(self, pick, folder):
        for path in self.chosen([pick]):
            target = self.clinic.photos / (new := self.new_path(folder))
            (self.clinic.photos / path).rename(target)
            self.holds(new, self.files[path])
            self.holds(path, None)

    @rule(first=PICK, second=PICK)
    def swap(self, first, second):
        paths = self.chosen([first, second])
        for path, number in zip(paths, [self.files[p] for p in reversed(paths)], strict=True):
            self.write(path, number)

    @rule(pick=PICK)
    def delete(self, pick):
        for path in self.chosen([pick]):
            (self.clinic.photos / path).unlink()
            self.holds(path, None)

    @property
    def reachable_emptied(self):
        return [p for p in self.emptied if not (self.share_is_away and p.startswith("share/"))]

    @rule(pick=PICK)
    def empty_or_restore_a_file(self, pick):
        for path in self.chosen([pick], self.reachable_emptied or None):
            self.emptied ^= {path}
            self.fresh.discard(path)
            self.stamp(
                self.clinic.put(path, b"" if path in self.emptied else bytes_of(self.files[path]))
            )

    @rule()
    def hide_or_restore_the_share(self):
        away = self.clinic.folder / "away"
        if self.share_is_away:
            away.rename(self.server)
        else:
            self.server.rename(away)
            if not self.as_link:
                self.server.mkdir()
        self.share_is_away = not self.share_is_away

    # The commands

    def run(self, name, command, kill_after):
        """Whether it finished. A killed process changes no file after the moment of its death."""
        steps = itertools.count()

        def mortal(change):
            def wrapped(*arguments):
                if kill_after is not None and next(steps) >= kill_after:
                    raise Killed
                change(*arguments)

            return wrapped

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Location, "write_bytes", mortal(Location.write_bytes))
            patch.setattr(Location, "delete", mortal(Location.delete))
            with suppress(Killed):
                command()
                DONE[name] += 1
                return True
        DONE[f"{name}, killed"] += 1
        return False

    def copies(self, number):
        return {path for path, held in self.files.items() if held == number}

    @rule(picks=SOME, age=st.none() | st.integers(1, 90), prune=st.booleans(), kill=KILL_AFTER)
    def score(self, picks, age, prune, kill):
        visible = set(self.visible)
        named = {self.files[path]: path for path in self.chosen(picks)}
        paths = named.values() if age else [p for p in visible if self.files[p] in named]
        lines = [f"{path},{patient_of(self.files[path])},{age or ''}\n" for path in sorted(paths)]
        table = "".join(["image,patient_id,age\n", *lines]) if lines else None
        in_sight = {self.files[path] for path in visible | self.settled}
        for number in set(self.photos.values()) - in_sight:  # nothing shows that it still exists
            self.patients[number].add(None), self.ages[number].add(None)
            self.labels[number].add(OUT)

        finished = self.run(
            "score", lambda: self.clinic.score(table, prune=prune, heatmaps=True), kill
        )
        for number in named:
            self.patients[number].add(patient_of(number)), self.ages[number].add(age)
            if finished and self.copies(number) <= visible:
                self.patients[number], self.ages[number] = {patient_of(number)}, {age}
            if patient_of(number) in self.erased_patients:
                self.perhaps_erased.add(number)
                self.erased[self.clinic.results] |= {number} if finished else set()
        self.fresh = visible if finished else set()
        self.settled |= self.fresh
        if finished:
            self.check_nothing_is_lost(visible)

    @rule(
        picks=SOME,
        label=st.sampled_from(["melanoma", "nevus", "unknown"]),
        consent=st.sampled_from(["yes", "yes", "yes", "no", ""]),
        kill=KILL_AFTER,
    )
    def index_add(self, picks, label, consent, kill):
        nameable = [path for path in self.fresh if self.files[path] not in self.perhaps_erased]
        paths = self.chosen(picks, nameable)
        lines = ["image,diagnosis,consent", "anchor.bmp,nevus,yes"]
        lines += [f"{path},{label},{consent}" for path in paths]
        finished = self.run("index add", lambda: self.clinic.add("\n".join(lines)), kill)
        outcome = OUT if consent != "yes" else None if label == "unknown" else label
        for number in (self.files[path] for path in paths):
            self.labels[number] = {outcome} | (set() if finished else self.labels[number])
        if finished:
            self.erased[self.clinic.index] |= self.erased[self.clinic.results]

    @rule(share_comes_or_goes=st.booleans(), picks=SOME, kill=KILL_AFTER)
    def night(self, share_comes_or_goes, picks, kill):
        """The usual sequence, which chance alone would seldom give."""
        if share_comes_or_goes:
            self.hide_or_restore_the_share()
        self.score([], None, True, kill)
        self.index_add(picks, "nevus", "yes", None)

    @rule(pick=PICK, kill=KILL_AFTER)
    def erase(self, pick, kill):
        known = [n for n in self.photos.values() if self.patients[n] == {patient_of(n)}]
        for patient in map(patient_of, self.chosen([pick], known)):
            erase = partial(dermray.erase, list(self.erased), patients=patient)
            if not self.run("erase", erase, kill):
                self.no_photo_has_anothers_details()
                erase()
            self.erased_patients.add(patient)
            self.perhaps_erased |= {n for n, ids in self.patients.items() if patient in ids}
            for numbers in self.erased.values():
                numbers.update(n for n in known if patient_of(n) == patient)

    # What must hold

    def rows(self):
        columns = ["path", "sha256", "status", "patient_id", "age", "thumbnail"]
        rows = open_results(self.clinic.results).read(columns).to_pylist()
        return [row for row in rows if row["path"] != "anchor.bmp"]

    def maps(self):
        return {f"_heatmaps/{file.name}" for file in self.clinic.results.glob("_heatmaps/*")}

    def check_nothing_is_lost(self, visible):
        rows = {row["path"]: row for row in self.rows()}
        assert self.clinic.rows("status").keys() == {"anchor.bmp", *rows}
        # A map that a kill cut off can be made again only while its photo is there.
        assert heatmaps(visible & rows.keys()) <= self.maps()
        for path in visible:
            if path in rows or self.files[path] not in self.perhaps_erased:
                assert self.photos[rows[path]["sha256"]] == (number := self.files[path])
                assert rows[path]["patient_id"] in self.patients[number]
                assert rows[path]["age"] in self.ages[number]

    @invariant()
    def each_scored_photo_has_its_row(self):
        DONE["step"] += 1
        lost = self.settled - {row["path"] for row in self.rows()}
        assert {self.files[path] for path in lost} <= self.perhaps_erased

    @invariant()
    def no_photo_has_anothers_details(self):
        for row in self.rows():
            if row["status"] == "ok":
                number = self.photos[row["sha256"]]
                assert row["patient_id"] in (None, patient_of(number))
                self.traces[number] |= {row["sha256"].encode(), row["thumbnail"]}

    @invariant()
    def no_heat_map_outlives_its_row(self):
        scored = [row["path"] for row in self.rows() if row["status"] == "ok"]
        assert self.maps() <= heatmaps(["anchor.bmp", *scored])

    @invariant()
    def the_index_has_each_case_with_its_own_diagnosis(self):
        records = dermray.open_index(self.clinic.index).records.to_pylist()
        cases = {case["digest"].to_bytes(8, "little", signed=True).hex(): case for case in records}
        for sha256, number in self.photos.items():
            if case := cases.get(sha256[:16]):
                assert case["label"] in self.labels[number]
                assert case["patient_id"] in (None, patient_of(number))
            else:
                assert OUT in self.labels[number] or number in self.perhaps_erased

    @invariant()
    def nothing_erased_is_stored(self):
        for folder, numbers in self.erased.items():
            stored = stored_bytes(folder) if self.erased_patients else b""
            traces = [patient.encode() for patient in self.erased_patients]
            for number in numbers:
                traces += [*self.traces[number], bytes.fromhex(hash_of(bytes_of(number))[:16])]
            assert [trace for trace in traces if trace in stored] == []


@pytest.mark.slow
def test_no_photo_is_mixed_up_lost_or_kept_after_erasure(monkeypatch):
    predictors = {}

    def one_predictor(model, backend):
        return predictors.get(backend) or predictors.setdefault(backend, Predictor(model, backend))

    monkeypatch.setattr(scoring, "Predictor", one_predictor)
    # A commit for every two images, so that a kill can fall between them.
    monkeypatch.setattr(
        scoring, "_shards", lambda rows, *_: [rows[n : n + 2] for n in range(0, len(rows), 2)]
    )
    monkeypatch.setattr(scoring, "_COMMIT_SECONDS", -1)
    options = settings(
        max_examples=4,
        stateful_step_count=40,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # shrinking a failure would go on in silence for minutes
        suppress_health_check=list(HealthCheck),
    )
    end = time.monotonic() + 60 * float(os.environ.get("DERMRAY_SOAK_MINUTES", "0"))
    for number in itertools.count():
        run_state_machine_as_test(seed(number)(NightlyLife), settings=options)
        if time.monotonic() > end:
            break
    print(f"Seeds 0 to {number}: {dict(DONE)}")

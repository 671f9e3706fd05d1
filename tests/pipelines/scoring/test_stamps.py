"""A file's size and time do not say which photo it is."""

import os
import shutil

import pytest

import dermray
from dermray.images.files import ImageFile
from tests.clinic import Clinic, hash_of, photo


def put(clinic, path, number):
    os.utime(clinic.put(path, number), (1, 1))


@pytest.fixture
def clinic(tmp_path):
    clinic = Clinic(tmp_path)
    put(clinic, "a/x.bmp", 1), put(clinic, "b/x.bmp", 2)
    clinic.score("image,patient_id\na/x.bmp,P1\nb/x.bmp,P2\n")
    return clinic


def test_another_photo_with_the_same_size_and_time_does_not_keep_the_patient(clinic):
    put(clinic, "a/x.bmp", 3)
    assert clinic.score().scored == 1
    assert clinic.rows("sha256")["a/x.bmp"] == hash_of(photo(3))
    assert clinic.rows("patient_id") == {"a/x.bmp": None, "b/x.bmp": "P2"}


def test_patients_follow_folders_that_swap_names(clinic):
    for old, new in ["ac", "ba", "cb"]:
        (clinic.photos / old).rename(clinic.photos / new)
    clinic.score()
    assert clinic.rows("patient_id") == {"a/x.bmp": "P2", "b/x.bmp": "P1"}


def test_another_photo_is_not_taken_for_an_erased_file(clinic):
    dermray.erase(clinic.results, patients="P1")
    put(clinic, "a/x.bmp", 3)
    assert clinic.score().erased == 0


def test_a_restored_archive_is_read_once_and_not_scored(clinic, monkeypatch):
    shutil.copytree(clinic.photos.rename(clinic.folder / "backup"), clinic.photos)
    assert clinic.score().scored == 0
    monkeypatch.delattr(ImageFile, "read")
    assert clinic.score().scored == 0
    assert clinic.rows("patient_id") == {"a/x.bmp": "P1", "b/x.bmp": "P2"}

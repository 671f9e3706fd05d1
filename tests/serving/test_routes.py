import base64
import io
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import ExifTags, Image

import dermray
from dermray.errors import OutageError, UserError
from dermray.model.folder import Model
from dermray.serving.answering import Answerer
from dermray.serving.service import Service
from tests.retrieval.archive import Archive
from tests.serving.conftest import BLUE, GREEN, MARKUP, serving, wait_until
from tests.spots import encoded, spot_model, spotted, without_head


def content(data_url):
    return base64.b64decode(data_url.partition(",")[2])


def test_classify_and_embed_give_the_predictors_answer(client, predictor):
    about = {"age": 60, "sex": "F", "site": "back"}
    expected = predictor.predict(BLUE, about, views=3)
    reply = client.post("classify", views=3, **about).json()
    assert reply["probabilities"] == pytest.approx(expected.probabilities, abs=1e-5)
    assert (reply["label"], reply["views"], reply["model"]) == ("mel", 3, expected.model)
    without = client.post("classify", views=3, age="", k="").json()
    assert without["confidence"] != pytest.approx(reply["confidence"], abs=1e-4)
    assert client.post("embed").json()["embedding"] == pytest.approx(expected.embedding, abs=1e-5)


def test_several_images_are_one_lesion_with_the_predictors_answer(client, predictor):
    photos = [encoded(Image.new("RGB", (300, 200), (40, 20, 20))), GREEN, BLUE]
    expected = predictor.predict_lesion(photos, {"age": 60}, views=2)
    for route in ("classify", "analyze"):
        reply = client.post(route, photos, age=60, views=2).json()
        assert reply["probabilities"] == pytest.approx(expected.probabilities, abs=1e-5)
        assert [photo["weight"] for photo in reply["photos"]] == pytest.approx(expected.weights)
        assert [photo["label"] for photo in reply["photos"][1:]] == [MARKUP, "mel"]
        assert (reply["photos"][0]["problems"], reply["views"]) == (["too dark"], 6)
        assert reply["width"] != 300  # the dark photo does not lead


def test_classify_gives_every_field_of_a_prediction(client, predictor):
    dark = encoded(Image.new("RGB", (300, 200), (40, 20, 20)))
    expected, reply = (
        predictor.predict(dark, views=1),
        client.post("classify", dark, views=1).json(),
    )
    assert reply.keys() ^ vars(expected).keys() == {"photos", "embedding", "view_features"}
    assert (reply["problems"], reply["width"], reply["height"]) == (["too dark"], 300, 200)


@pytest.mark.parametrize(
    ("route", "fields", "unused"),
    [
        ("classify", {"age": 60, "site": "back", "sex": " ", "where": ""}, []),
        ("classify", {"age": 60, "site": "face", "k": 3}, ["site", "k"]),  # it knows only backs
        ("embed", {"age": 60, "views": 3}, ["age", "views"]),
        ("similar", {"sex": "F", "where": "sex=female"}, ["sex"]),
        ("analyze", {"site": "face", "target": "mel", "k": 3}, ["site"]),
    ],
)
def test_what_was_given_and_had_no_effect_is_reported(client, route, fields, unused):
    assert client.post(route, **fields).json()["unused"] == unused


def test_a_heat_map_reports_unused_fields_in_a_header(client):
    assert client.post("explain", site="face", k=3, views=1).headers["dermray-unused"] == "site, k"
    assert "dermray-unused" not in client.post("explain", site="back", views=1).headers


def test_similar_gives_recorded_cases_with_thumbnails(client):
    reply = client.post("similar", k=4).json()
    assert [case["name"] for case in reply["neighbors"]] == ["Melanoma"] * 4
    assert reply["vote"]["counts"] == {"mel": 4}
    assert Image.open(io.BytesIO(content(reply["neighbors"][0]["thumbnail"]))).size == (200, 150)


def test_similar_says_when_the_photo_is_unlike_the_training_data(client):
    images = BLUE, encoded(Image.new("RGB", (64, 64)))
    assert [client.post("similar", image).json()["unfamiliar"] for image in images] == [False, True]


def test_a_store_that_is_out_of_reach_is_no_mistake_of_the_callers(client, monkeypatch):
    def thumbnail(_neighbor):
        raise OutageError("The store does not answer.")

    monkeypatch.setattr(client.service.index, "thumbnail", thumbnail)
    reply = client.post("similar")
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "5")


def test_similar_honours_filters_and_leaves_out_the_photos_own_patient(client, spots):
    def lesions(image=BLUE, **fields):
        cases = client.post("similar", image, k=8, **fields).json()["neighbors"]
        return sorted(case["lesion_id"] for case in cases)

    assert lesions(where=["sex=female", "label=mel"]) == ["L1", "L3"]
    assert lesions(where="label=mel", patient_id="P0", lesion_id="") == ["L2", "L3"]
    assert lesions(where="label=mel", lesion_id="L1") == ["L0", "L2", "L3"]
    indexed = (spots / "photos" / "<i>blue3.png").read_bytes()
    assert lesions(indexed, where="label=mel") == ["L0", "L1"]


def test_analyze_gives_every_answer_from_one_pass(client):
    views = client.metric("views_sum")
    reply = client.post("analyze", GREEN, views=2, target="mel").json()
    assert client.metric("views_sum") == views + 2
    assert (reply["label"], reply["target"], reply["tags"]) == (MARKUP, "mel", ["<b>veil</b>"])
    assert reply["embedding"] == pytest.approx(
        client.post("embed", GREEN).json()["embedding"], abs=1e-5
    )
    assert reply["neighbors"][0]["label"] == MARKUP
    layer = Image.open(io.BytesIO(content(reply["heatmap"])))
    assert layer.has_transparency_data
    assert layer.width / layer.height == 240 / 180


def test_pictures_come_back_upright_and_without_exif(client):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.ImageDescription: "patient 4711"})
    upload = encoded(spotted((0.5, 0.5)), "JPEG", exif=exif)
    overlay = client.post("explain", upload, views=1)
    assert overlay.headers["content-type"] == "image/png"
    for data in (overlay.content, content(client.post("analyze", upload).json()["photo"])):
        assert Image.open(io.BytesIO(data)).size == (180, 240)
        assert b"4711" not in data


@pytest.mark.parametrize(
    ("route", "fields", "status", "cause"),
    [
        ("classify", {"age": "old"}, 422, "'old' is not an age"),
        ("classify", {"age": [40, 60]}, 422, "more than once"),
        ("classify?age=60", {}, 422, "`age` goes in the form"),
        ("classfy", {}, 404, "/docs"),
        ("classify", {"agee": 60}, 422, "Did you mean 'age'"),
        ("classify", {"site": "fase"}, 422, "Did you mean 'face'"),
        ("classify", {"views": 65}, 422, "from 1 to 64"),
        ("explain", {"target": "psoriasis"}, 422, "no diagnosis or tag"),
        ("similar", {"k": 1001}, 422, "1000"),
        ("similar", {"where": "colour=red"}, 422, "Cannot filter on 'colour'"),
        ("classify", {"image": b""}, 422, "empty"),
        ("classify", {"image": [BLUE, b"%PDF-1.7 and so on"]}, 415, "image 2 of 2: "),
        ("classify", {"image": [BLUE] * 17}, 422, "at most 16 photos"),
        ("classify", {"image": BLUE[:200]}, 422, "truncated"),
        ("classify", {"image": b"%PDF-1.7 and so on"}, 415, "not a JPEG"),
        ("classify", {"image": b"GIF89a\x60\xea\x60\xea\0\0\0,\0\0\0\0\1\0\1\0\0\2"}, 413, "mega"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_its_cause_and_status(client, route, fields, status, cause):
    reply = client.post(route, **fields)
    assert (reply.status_code, cause in reply.json()["detail"]) == (status, True), reply.text


def test_only_an_uploaded_file_is_taken_as_the_image(client, spots):
    url, path = f"{client.url}/v1/classify", str(spots / "photos" / "<i>blue0.png")
    named = client.session.post(url, files={"image": (None, path)})
    assert (named.status_code, "uploaded file" in named.json()["detail"]) == (422, True)
    assert client.session.post(url, json={"image": path}).status_code == 415
    malformed = {"content-type": "multipart/form-data; boundary=x"}
    assert client.session.post(url, b"no form", headers=malformed).status_code == 400


def test_a_broken_image_fails_alone(client):
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda x: client.post("classify", x), [BLUE, BLUE[:200], GREEN] * 3)
    assert [reply.json().get("label") for reply in replies] == ["mel", None, MARKUP] * 3


def test_an_embedding_model_without_an_index_serves_what_it_can(predictor):
    model = without_head(predictor.model)
    model = Model(
        model.spec, held={name: predictor.model.read(name) for name in model.spec.files()}
    )
    with serving(dermray.load(model, runtime="torch")) as bare:
        analysis = bare.post("analyze").json()
        assert len(analysis["embedding"]) == bare.get("/v1/model").json()["embedding_width"]
        assert (analysis["label"], analysis["heatmap"], analysis["neighbors"]) == (None, None, [])
        unused = bare.post("analyze", age=60, where="sex=male").json()["unused"]
        assert unused == ["age", "where"]
        for route, cause in [
            ("classify", "embeddings"),
            ("explain", "embeddings"),
            ("similar", "--index"),
        ]:
            assert cause in bare.post(route).json()["detail"]


def test_an_index_of_another_model_is_refused_at_the_start(predictor, spots):
    other = predictor.spec.model_copy(update={"views": predictor.spec.views[1:]})
    with pytest.raises(UserError, match="another model"):
        Service(Model(other), spots / "index")


@pytest.mark.slow
def test_an_updated_index_is_picked_up_without_a_failed_request(predictor, spots, tmp_path):
    index = shutil.copytree(spots / "index", tmp_path / "index")
    with serving(predictor, index) as client, ThreadPoolExecutor() as pool:
        removal = pool.submit(dermray.remove_from_index, index, patients="P0")
        wait_until(lambda: len(client.post("similar", k=8).json()["neighbors"]) == 6)
        assert removal.result().cases == client.get("/v1/model").json()["index"]["cases"]
        assert client.metric("index_info", cases="6") == 1


def test_an_erased_patient_is_gone_from_the_very_next_request(
    predictor, spots, tmp_path, monkeypatch
):
    monkeypatch.setattr("dermray.serving.service._INDEX_CHECK_SECONDS", 3600)
    index = shutil.copytree(spots / "index", tmp_path / "index")
    with serving(predictor, index) as client:
        for patient, route, left in [("P0", "similar", 6), ("P1", "analyze", 4)]:
            dermray.remove_from_index(index, patients=patient)
            assert len(client.post(route, k=8).json()["neighbors"]) == left


@pytest.mark.slow
def test_an_index_that_cannot_be_followed_shows_no_case_until_it_can(predictor, spots, tmp_path):
    """The commit that the service still has open may hold someone who has since been erased."""
    index = shutil.copytree(spots / "index", tmp_path / "index")
    other = Archive(tmp_path / "other").score(["a"], [[1] * 8])
    with serving(predictor, index) as client:
        dermray.build_index(other.results, index, replace=True)
        wait_until(lambda: client.post("similar").status_code == 503)
        analysis = client.post("analyze").json()
        assert (analysis["label"], analysis["neighbors"], analysis["index"]) == ("mel", [], None)
        assert client.metric("index_info", cases="0") == 1
        dermray.build_index(spots / "results", index, replace=True)
        wait_until(lambda: len(client.post("similar").json().get("neighbors", ())) == 5)


def test_a_replica_that_loaded_another_model_gives_no_answer(client, monkeypatch):
    other = dermray.load(spot_model(side=64), runtime="torch", precision="fp32")
    monkeypatch.setattr(client.service, "replicas", Answerer(other))
    reply = client.post("similar")
    assert (reply.status_code, "Deploy the service again" in reply.json()["detail"]) == (500, True)


def test_metrics_count_what_was_asked_and_answered(predictor):
    with serving(predictor) as client:
        for image in (BLUE, BLUE, GREEN, b"", encoded(Image.new("RGB", (64, 64)))):
            client.post("classify", image, views=2)
        client.get("/patients/4711")
        assert client.metric("requests_total", route="/v1/classify") == 5
        assert client.metric("errors_total", route="/v1/classify", status="422") == 1
        assert client.metric("errors_total", route="other", status="404") == 1
        assert client.metric("request_seconds_count", route="/v1/classify") == 4
        assert client.metric("stage_seconds_count", stage="network") == 4
        assert client.metric("predictions_total", label="mel") >= 2
        expected = {"views_sum": 8, "batch_size_sum": 4, "unfamiliar_total": 1, "queue_depth": 0}
        assert {name: client.metric(name) for name in expected} == expected
        assert client.metric("model_info", model=predictor.spec.fingerprint) == 1


def test_openapi_describes_the_form_and_docs_show_an_example(client):
    route = client.get("/openapi.json").json()["paths"]["/v1/classify"]["post"]
    assert list(route["requestBody"]["content"]) == ["multipart/form-data"]
    assert "&#34;label&#34;: &#34;mel&#34;" in client.get("/docs").text

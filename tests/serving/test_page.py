"""The web page in real Chromium."""

import io
import shutil
from dataclasses import replace

import pytest
from PIL import Image

from dermray.model.predictor import Predictor
from tests.serving.conftest import BLUE, GREEN, MARKUP, serving
from tests.spots import encoded

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs `chromium` on PATH: install it with your package manager")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """Fails the test on a script error, a blocked resource, or a request to another host."""
    with browser.new_context() as context:
        page, faults, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line))
        page.on("request", lambda request: urls.append(request.url))
        yield page
    assert not faults
    assert all(url.startswith(("http://127.0.0.1:", "data:")) for url in urls)


def upload(page, data, name="photo.png"):
    expect(page.locator("#workspace")).to_be_visible()
    page.set_input_files("#file", {"name": name, "mimeType": "image/png", "buffer": data})


def test_the_page_says_what_the_model_knows_before_any_upload(page, client):
    page.goto(client.url)
    expect(page.get_by_text("This model knows only drawn spots.").first).to_be_visible()
    expect(page.get_by_text("not a medical device")).to_be_visible()
    page.get_by_text("About this model").click()
    expect(page.locator("#card p b")).to_have_text("only spots")
    expect(page.get_by_role("cell")).to_have_text([MARKUP, "4"])
    page.get_by_role("link", name="HTTP API").click()
    expect(page.get_by_role("heading", name="POST /v1/analyze")).to_be_visible()


def test_markup_in_labels_tags_and_file_names_stays_text(page, client):
    page.goto(client.url)
    upload(page, GREEN, f"{MARKUP}.png")
    expect(page.locator("#ranking span")).to_have_text([MARKUP, "Melanoma"])
    expect(page.locator("#file-name")).to_have_text(f"{MARKUP}.png")
    expect(page.locator("#tags")).to_contain_text("<b>veil</b>")
    expect(page.locator("#cases li").first).to_contain_text(MARKUP)
    expect(page.locator("#cases li").first).to_contain_text("<i>green")
    upload(page, b"no picture", f"{MARKUP}.png")
    expect(page.get_by_role("alert")).to_contain_text(f"{MARKUP}.png: The upload cannot be read")
    expect(page.locator("#ranking")).to_be_hidden()  # the last photo's answer has gone
    assert page.locator("img[src=x], i").count() == 0
    assert page.evaluate("window.injected") is None


def test_the_heat_map_lies_on_the_spot_and_the_slider_fades_it(page, client):
    def redness_of_spot():
        shot = Image.open(io.BytesIO(page.locator(".stack").screenshot())).convert("RGB")
        zoom = min(shot.width / 240, shot.height / 180)
        return shot.getpixel((shot.width / 2 - 24 * zoom, shot.height / 2 - 18 * zoom))[0]

    page.goto(client.url)
    upload(page, BLUE)
    assert redness_of_spot() > 80
    page.get_by_label("Heat map opacity").press("Home")
    assert redness_of_spot() < 40


def test_a_site_that_the_model_cannot_use_is_not_passed_off_as_given(page, client):
    page.goto(client.url)
    page.locator("#patient").get_by_label("Sex").select_option("Male")
    page.locator("#patient").get_by_label("Site").select_option("Face")
    upload(page, BLUE)
    expect(page.locator("#unused")).to_have_text("The model could not use the site that you gave.")
    expect(page.locator("#status")).to_have_text("Given male")
    expect(page.locator("#outline")).to_be_hidden()  # this model draws none


def test_the_page_shows_problems_type_malignancy_and_the_outline(page, client, monkeypatch):
    predict = Predictor.predict_photo
    found = {"problems": ["too small", "too dark"], "photo_type": "clinical", "malignancy": 0.34}
    found |= {"outline": [(0.25, 0.5), (0.75, 0.5), (0.75, 1)], "lesion_area": 0.12}
    monkeypatch.setattr(
        Predictor, "predict_photo", lambda *a, **k: replace(predict(*a, **k), **found)
    )
    page.goto(client.url)
    upload(page, BLUE)
    expect(page.locator("#problems")).to_contain_text("This photo is too small and too dark")
    expect(page.locator("#photo-type")).to_have_text("This looks like a clinical photo.")
    expect(page.locator("#malignancy b")).to_have_text("34%")
    frame = page.locator(".stack").bounding_box()
    drawn = page.locator("#outline polygon").evaluate("node => node.getBoundingClientRect()")
    zoom = min(frame["width"] / 240, frame["height"] / 180)
    centre = frame["x"] + frame["width"] / 2, frame["y"] + frame["height"] / 2
    expected = centre[0] - 60 * zoom, centre[1], 120 * zoom, 90 * zoom
    assert [drawn[key] for key in ("x", "y", "width", "height")] == pytest.approx(expected, abs=3)
    page.get_by_label("Outline: 12% of the photo").uncheck()
    expect(page.locator("#outline")).to_be_hidden()


def test_fields_target_and_filters_reach_the_service(page, client):
    page.goto(client.url)
    upload(page, BLUE)
    page.get_by_label("Evidence for").select_option("Tag: <b>veil</b>")
    expect(page.locator("#heatmap")).to_have_attribute(
        "alt", "Heat map of the evidence for <b>veil</b>"
    )
    page.locator("#patient").get_by_label("Sex").select_option("Male")
    expect(page.locator("#workspace")).to_have_attribute("aria-busy", "false")
    page.locator("#patient").get_by_label("Age").fill("70")
    with page.expect_response("**/v1/analyze") as reply:
        page.keyboard.press("Tab")
    expected = client.post("classify", age=70, sex="male", views=10).json()["confidence"]
    assert reply.value.json()["confidence"] == pytest.approx(expected, abs=1e-5)
    expect(page.locator("#workspace")).to_have_attribute("aria-busy", "false")
    with page.expect_response("**/v1/similar"):
        page.locator("#filters").get_by_label("Diagnosis").select_option(MARKUP)
    expect(page.locator("#cases b")).to_have_text([MARKUP] * 4)
    expect(page.locator("#ranking li").first).to_contain_text("Melanoma")
    upload(page, BLUE)  # and the filter does not carry over to the next photo
    expect(page.locator("#cases b").first).to_have_text("Melanoma")


def test_a_mistyped_age_is_refused_and_not_left_out(page, client):
    page.goto(client.url)
    upload(page, BLUE)
    expect(page.locator("#ranking")).to_be_visible()
    page.locator("#patient").get_by_label("Age").press_sequentially("6e\n")
    expect(page.get_by_role("alert")).to_contain_text("'6e' is not an age")
    expect(page.locator("#photo")).to_be_visible()
    for part in ("#ranking", "#heatmap", "#cases"):
        expect(page.locator(part)).to_be_hidden()


def test_one_patients_details_do_not_pass_to_the_next_photo(page, client):
    def confidence_for(photo):
        with page.expect_response("**/v1/analyze") as reply:
            upload(page, photo)
        return pytest.approx(reply.value.json()["confidence"], abs=1e-5)

    page.goto(client.url)
    page.locator("#patient").get_by_label("Age").fill("70")
    page.locator("#patient").get_by_label("Sex").select_option("Male")
    told = client.post("classify", age=70, sex="male", views=10).json()["confidence"]
    assert confidence_for(BLUE) == told
    expect(page.locator("#status")).to_have_text("Given age 70, male")
    assert told != confidence_for(BLUE) == client.post("classify", views=10).json()["confidence"]
    expect(page.locator("#status")).to_have_text("From the photo alone")
    expect(page.locator("#diagnoses")).to_contain_text("knows only drawn spots")


def test_quick_changes_wait_for_one_request_and_the_last_is_shown(page, client):
    def hold_the_first(route):
        sent.append(route)
        if len(sent) > 1:
            route.continue_()

    sent = []
    page.route("**/v1/analyze", hold_the_first)
    page.goto(client.url)
    with page.expect_request("**/v1/analyze"):
        upload(page, BLUE)
    for index in range(1, 9):
        page.locator("#patient").get_by_label("Site").select_option(index=index)
    upload(page, GREEN)
    sent[0].continue_()
    expect(page.locator("#ranking span")).to_have_text([MARKUP, "Melanoma"])
    assert len(sent) == 2


def test_the_page_waits_for_a_busy_service(page, client):
    busy = {"status": 503, "headers": {"Retry-After": "0.01"}}
    page.route("**/v1/analyze", lambda route: route.fulfill(**busy), times=2)
    page.goto(client.url)
    upload(page, BLUE)
    expect(page.locator("#ranking li").first).to_contain_text("Melanoma")


@pytest.mark.parametrize(
    "event", ["DragEvent('drop', {dataTransfer: d})", "ClipboardEvent('paste', {clipboardData: d})"]
)
def test_a_photo_can_be_dropped_or_pasted(page, client, event):
    page.goto(client.url)
    expect(page.locator("#drop")).to_be_visible()
    script = "d.items.add(new File([new Uint8Array(bytes)], 'a.png')); document.dispatchEvent"
    page.evaluate(f"(bytes, d = new DataTransfer()) => {{ {script}(new {event}) }}", list(BLUE))
    expect(page.locator("#ranking li").first).to_contain_text("Melanoma")


def test_an_unfamiliar_image_gets_a_statement_in_place_of_the_ranking(page, client):
    page.goto(client.url)
    upload(page, encoded(Image.new("RGB", (64, 64))))
    expect(page.get_by_text("does not recognise this image")).to_be_visible()
    for part in ("#ranking", "#tags", "#heatmap"):
        expect(page.locator(part)).to_be_hidden()


def test_it_works_on_a_phone_by_keyboard_with_a_token(page, predictor, spots):
    page.set_viewport_size({"width": 340, "height": 700})
    with serving(predictor, spots / "index", token="s3cret") as client:
        page.goto(client.url)
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.type("wrong\n")
        expect(page.get_by_role("alert")).to_have_text("That token is not accepted.")
        page.keyboard.press("ControlOrMeta+A")
        page.keyboard.type("s3cret\n")
        with page.expect_file_chooser() as chooser:
            expect(page.get_by_role("button", name="Choose a photo")).to_be_focused()
            page.keyboard.press("Enter")
        chooser.value.set_files({"name": "x" * 90, "mimeType": "image/png", "buffer": BLUE})
        expect(page.locator("#cases img")).to_have_count(6)
        assert page.locator("#cases img").first.evaluate("image => image.decode().then(() => true)")
        assert page.evaluate("document.documentElement.scrollWidth") == 340
        upload(page, GREEN)
        expect(page.locator("#ranking li").first).to_contain_text(MARKUP)
        expect(page.get_by_role("button", name="Choose another")).to_be_focused()

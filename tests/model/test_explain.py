import numpy as np
import pytest
from PIL import ExifTags, Image
from typer.testing import CliRunner

import dermray
from dermray.__main__ import app
from dermray.errors import UserError
from dermray.storage.locations import Location
from tests.model.test_heatmaps import BLUE_AT, GREEN_AT, hot_spot
from tests.spots import spot_model, spotted, without_head


@pytest.mark.slow
def test_the_command_writes_an_overlay_without_exif_and_the_raw_map(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spot_model().save(Location.of("model"))
    exif = Image.Exif()
    exif[ExifTags.Base.ImageDescription] = "patient 4711"
    spotted(BLUE_AT).save("a.jpg", exif=exif)
    command = "explain a.jpg --model model --age 60 --site back --out map.png --raw map.npy"
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert "Evidence for Melanoma, from 10 views" in result.output
    assert Image.open("map.png").size == (240, 180)
    assert b"patient 4711" not in (tmp_path / "map.png").read_bytes()
    assert hot_spot(np.load("map.npy")) == pytest.approx(BLUE_AT, abs=0.03)


def test_score_keeps_a_map_for_each_readable_image(tmp_path):
    (photos := tmp_path / "photos").mkdir()
    spotted(blue=BLUE_AT).save(photos / "blue.png")
    spotted(green=GREEN_AT).save(photos / "green.png")
    (photos / "broken.png").write_bytes(b"no picture")
    dermray.score(photos, spot_model(), tmp_path / "out", heatmaps=True, runtime="torch")
    blue_overlay, blue, green_overlay, green = sorted((tmp_path / "out/_heatmaps").iterdir())
    assert hot_spot(np.load(blue)) == pytest.approx(BLUE_AT, abs=0.03)
    assert hot_spot(np.load(green)) == pytest.approx(GREEN_AT, abs=0.03)
    assert Image.open(blue_overlay).size == Image.open(green_overlay).size == (240, 180)


def test_score_refuses_heat_maps_of_an_embedding_model_before_it_writes(tmp_path):
    spotted().save(tmp_path / "a.png")
    with pytest.raises(UserError, match="only embeddings"):
        dermray.score(tmp_path, without_head(spot_model()), tmp_path / "out", heatmaps=True)
    assert not (tmp_path / "out").exists()

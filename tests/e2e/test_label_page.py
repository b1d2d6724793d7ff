"""The labelling page in a real browser. It takes Chromium on the PATH, and `pip install playwright`."""

import shutil
from pathlib import Path

import pytest

from con2em_jax import adapt
from tests import fitting
from tests.fitting import BACKBONE, HOSTILE, rows_of

playwright = pytest.importorskip("playwright.sync_api")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="takes Chromium")


@pytest.mark.parametrize("width", [1200, 360])
def test_a_person_labels_by_keyboard_reloads_and_saves(width, tmp_path, tmp_path_factory):
    fitted, out = fitting.solved(tmp_path_factory), tmp_path / "model"
    asked = rows_of(Path(adapt(fitted.new_site, fitted.workdir, out, backbone=BACKBONE)["to_label"]).read_text())
    keys = [str(1 + [HOSTILE, "blue", "green"].index(Path(row["path"]).parent.name)) for row in asked]
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page, errors = browser.new_page(viewport={"width": width, "height": 740}), []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto((out / "label.html").as_uri())
        assert ".png" not in page.inner_text("body") and HOSTILE in page.inner_text("#classes")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.keyboard.press("z")
        assert page.evaluate("stage.scrollWidth > 2 * stage.clientWidth")

        for key in ["2" if keys[0] != "2" else "1", "ArrowLeft", *keys[:10]]:  # a slip, which is corrected
            page.keyboard.press(key)
        page.reload()
        assert page.inner_text("#status") == "Picture 11 of 20. 10 answered."
        for key in [*keys[10:18], "?"]:
            page.keyboard.press(key)
        with page.expect_download() as download:
            page.keyboard.press("s")
        download.value.save_as(tmp_path / download.value.suggested_filename)
        assert not errors

    summary = adapt(fitted.new_site, fitted.workdir, out, labels=tmp_path / "to_label.csv", backbone=BACKBONE)
    assert [summary["accuracy"][key] for key in ("labels", "passed_over", "value")] == [18, 1, 1]

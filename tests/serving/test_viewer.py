"""The viewer in headless Chromium. All images are synthetic."""

import json
import shutil
import threading

import numpy as np
import pandas as pd
import pytest
import uvicorn
from scan_files import write_series
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from serving_helpers import make_ct_volume, wait_until

from covidjax.data.read_options import ReadOptions
from covidjax.serving.access import AccessPolicy
from covidjax.serving.app import create_app
from covidjax.serving.cases import index_inputs
from covidjax.serving.limits import Limits
from covidjax.serving.server import open_socket
from covidjax.serving.service import open_service

pytestmark = pytest.mark.slow

TOKEN = "0123456789abcdef"
MARKUP = "<img src=x onerror=alert(1)>"
LIST_OVERFLOWS = """
const containers = document.querySelectorAll("html, header, #filters, #scroller, #case, #toolbar");
return [...containers].filter((e) => e.scrollWidth > Math.min(e.clientWidth, 375)).map((e) => e.id);
"""
SUMMARIZE_CANVAS = """
const canvas = document.getElementById("image");
const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
copy.drawImage(canvas, 0, 0);
const { data } = copy.getImageData(0, 0, canvas.width, canvas.height);
const sums = { gray: 0, outline: 0, heat: 0 };
for (let index = 0; index < data.length; index += 4) {
  sums.gray += data[index + 1];
  sums.outline += data[index + 1] - data[index] > 60;
  sums.heat += data[index] - data[index + 1] > 3;
}
return sums;
"""


class Page:
    """The viewer of a running server."""

    def __init__(self, browser, service, url):
        self.browser, self.service, self.url = browser, service, url

    def open_viewer(self, width=1300, inputs=()):
        self.service.worklist.add_cases(index_inputs(self.service.model, inputs, ReadOptions()))
        metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 500}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        self.browser.get(f"{self.url}#token={TOKEN}")
        wait_until(lambda: self.get_text("summary"))

    def find_element(self, element_id):
        return self.browser.find_element(By.ID, element_id)

    def get_text(self, element_id):
        return self.find_element(element_id).get_property("textContent")

    def wait_for_text(self, element_id, expected):
        wait_until(lambda: expected in self.get_text(element_id))

    def wait_for_scores(self, summary):
        wait_until(lambda: self.get_text("summary") == summary)

    def list_names(self):
        script = "return [...document.querySelectorAll('.row .name')].map(e => e.textContent)"
        return self.browser.execute_script(script)

    def upload_files(self, *files):
        self.find_element("file-input").send_keys("\n".join(map(str, files)))

    def select_flag(self, flag):
        self.browser.find_element(By.CSS_SELECTOR, f"[name=flag][value='{flag}']").click()

    def press_keys(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def wait_for_canvas(self, condition):
        """Return the canvas's sum of gray levels and its layers' areas, once they satisfy it."""
        return wait_until(
            lambda: condition(s := self.browser.execute_script(SUMMARIZE_CANVAS)) and s
        )


@pytest.fixture
def page(browser, radiomics_model):
    """A page that must log no error and request nothing from elsewhere."""
    with (
        open_service(radiomics_model, Limits()) as service,
        open_socket("127.0.0.1", 0) as listener,
    ):
        config = uvicorn.Config(
            create_app(service, AccessPolicy(TOKEN)), log_config=None, ws="none"
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        try:
            browser.get_log("performance")  # discards earlier entries
            yield Page(browser, service, url)
            assert browser.get_log("browser") == []
            events = [json.loads(e["message"])["message"] for e in browser.get_log("performance")]
            requests = [
                e["params"]["request"] for e in events if e["method"].endswith("WillBeSent")
            ]
            assert requests
            assert all(request["url"].startswith(url) for request in requests)
        finally:
            browser.get("about:blank")
            server.should_exit = True
            thread.join()


@pytest.fixture
def images(phantoms):
    return sorted(phantoms.parent.glob("*/*.png"))[::20]


def test_upload_sort_filter_download_and_remove(page, radiomics_model, images, tmp_path):
    page.open_viewer()
    welcome_text = page.find_element("welcome").text
    threshold = f"reaches {100 * radiomics_model.card['threshold']:.3g}"
    for expected in ("not a patient's risk", threshold, "was trained on", "not a medical device"):
        assert expected in welcome_text
    assert "Below that, normal is predicted. This is a threshold that " in welcome_text
    assert "This flag marks a scan that is unlike the training data" in welcome_text
    damaged = tmp_path / f"={MARKUP}.png"
    damaged.write_bytes(b"damaged")
    page.upload_files(*images, damaged)
    page.wait_for_scores(f"{len(images) + 1} cases")

    table = radiomics_model.predict(images).assign(name=[path.name for path in images])
    by_probability = table.sort_values("p_COVID", ascending=False)["name"].tolist()
    Select(page.find_element("sort-key")).select_by_value("probability")
    assert page.list_names() == [*by_probability, damaged.name]
    page.find_element("reverse").click()
    assert page.list_names() == [*by_probability[::-1], damaged.name]
    Select(page.find_element("class-filter")).select_by_value("normal")
    assert set(page.list_names()) == set(table["name"][table["prediction"] == "normal"])
    Select(page.find_element("class-filter")).select_by_value("")
    page.select_flag("unfamiliar")
    assert set(page.list_names()) == set(table["name"][table["unfamiliar"]])
    page.select_flag("error")
    assert page.list_names() == [damaged.name]
    page.browser.find_element(By.CLASS_NAME, "row").click()
    page.wait_for_text("viewport-message", "cannot be displayed")
    assert "Not classified" in page.get_text("result")
    assert page.get_text("case-name") == damaged.name
    page.select_flag("")
    page.find_element("min-probability").send_keys(
        f"{100 * table['p_COVID'].nlargest(3)[1:].mean():.4f}"
    )
    assert page.list_names() == by_probability[1::-1]

    behavior = {"behavior": "allow", "downloadPath": str(tmp_path)}
    page.browser.execute_cdp_cmd("Browser.setDownloadBehavior", behavior)
    page.find_element("download").click()
    wait_until((tmp_path / "predictions.csv").exists)
    downloaded = pd.read_csv(tmp_path / "predictions.csv")
    assert downloaded["path"].tolist() == [*table["name"], f"'{damaged.name}"]
    np.testing.assert_allclose(downloaded["p_COVID"][:-1], table["p_COVID"], atol=1e-3)

    page.find_element("remove-uploads").click()
    page.browser.switch_to.alert.accept()
    wait_until(page.find_element("welcome").is_displayed)


def test_layers_window_zoom_and_keyboard(page, images):
    page.open_viewer(inputs=images[:2])
    page.wait_for_scores("2 cases")
    page.wait_for_canvas(lambda sums: sums["outline"] and sums["heat"])
    page.find_element("heat-layer").click()
    page.wait_for_canvas(lambda sums: sums["outline"] and not sums["heat"])
    page.press_keys("o")
    plain = page.wait_for_canvas(lambda sums: not sums["outline"])

    canvas = page.find_element("image")
    ActionChains(page.browser).drag_and_drop_by_offset(canvas, 300, 0).perform()
    page.wait_for_canvas(lambda sums: sums["gray"] < 0.8 * plain["gray"])
    page.press_keys("0")
    page.wait_for_canvas(lambda sums: sums == plain)
    page.find_element("window-tool").click()
    ActionChains(page.browser).drag_and_drop_by_offset(canvas, -100, 200).perform()
    page.wait_for_text("window-readout", "W 80  L 70 %")
    page.wait_for_canvas(lambda sums: sums["gray"] < 0.8 * plain["gray"])
    ActionChains(page.browser).scroll_from_origin(ScrollOrigin(canvas, 0, 0), 0, -200).perform()
    page.wait_for_text("zoom-readout", "Zoom 1.5×")

    page.press_keys(Keys.ARROW_DOWN)
    page.wait_for_text("case-name", images[1].name)
    page.wait_for_text("window-readout", "W 100  L 50 %")
    page.press_keys(Keys.ARROW_UP)
    page.wait_for_canvas(lambda sums: sums == plain)


def test_series_has_slices_scores_and_hounsfield_windows(page, radiomics_model, tmp_path):
    series = write_series(tmp_path / "series", make_ct_volume())
    scores = radiomics_model.predict(series, per="slice")["p_COVID"]
    suspicious_slice = radiomics_model.predict(series)["suspicious_slice"][0]
    page.open_viewer()
    page.find_element("directory-input").send_keys(str(series))
    page.wait_for_scores("1 case")
    assert page.list_names() == ["series"]
    assert "Volume" in page.get_text("rows")
    page.wait_for_text("suspicious-slice", str(suspicious_slice))
    page.wait_for_text("slice-readout", f"Slice {suspicious_slice} of 6")
    bars = page.browser.find_elements(By.CSS_SELECTOR, "#slice-chart rect")
    heights = [float(bar.get_dom_attribute("height")) for bar in bars]
    np.testing.assert_allclose(heights, scores.clip(0.03), atol=1e-3)

    page.press_keys(*[Keys.ARROW_LEFT] * 6, Keys.ARROW_RIGHT)
    page.wait_for_text("slice-readout", "Slice 2 of 6")
    page.wait_for_text("window-readout", "W 1500  L -600 HU")
    page.press_keys("2")
    page.wait_for_text("window-readout", "W 400  L 40 HU")
    page.find_element("slice-slider").send_keys(Keys.END)
    page.wait_for_text("slice-readout", "Slice 6 of 6")
    assert page.get_text("slice-score").startswith("Slice 6: COVID")


def test_dropped_directory_is_uploaded(page, images, tmp_path):
    for label in ("COVID", "normal"):
        (tmp_path / "study" / label).mkdir(parents=True)
        shutil.copy(images[0], tmp_path / "study" / label / "a.png")
    page.open_viewer()
    data = {"items": [], "files": [str(tmp_path / "study")], "dragOperationsMask": 1}
    for event_type in ("dragEnter", "dragOver", "drop"):
        event = {"type": event_type, "x": 300, "y": 300, "data": data}
        page.browser.execute_cdp_cmd("Input.dispatchDragEvent", event)
    page.wait_for_scores("2 cases")
    assert page.get_text("count-mistake") == "1"


def test_labels_and_mistakes_on_a_phone(page, radiomics_model, images, tmp_path):
    predictions = radiomics_model.predict(images[:2])["prediction"]
    wrong_label = {"COVID": "normal", "normal": "COVID"}[predictions[1]]
    sheet = pd.DataFrame({"path": images[:3], "label": [predictions[0], wrong_label, MARKUP]})
    sheet.to_csv(tmp_path / "labels.csv", index=False)
    page.open_viewer(width=375, inputs=[tmp_path / "labels.csv"])
    page.wait_for_scores("3 cases")
    assert f"Label: {MARKUP}" in page.get_text("rows")
    page.select_flag("mistake")
    assert page.list_names() == [images[1].name]

    assert page.browser.execute_script(LIST_OVERFLOWS) == []
    assert not page.find_element("case").is_displayed()
    page.browser.find_element(By.CLASS_NAME, "row").click()
    page.wait_for_canvas(lambda sums: sums["outline"])
    assert f"Mistake: the label is {wrong_label}" in page.find_element("result").text
    assert page.browser.execute_script(LIST_OVERFLOWS) == []
    page.find_element("back").click()
    assert page.find_element("worklist").is_displayed()
    page.select_flag("")
    page.browser.find_elements(By.CLASS_NAME, "row")[2].click()
    page.wait_for_text("result", f"The label is {MARKUP}. The model has no class of that name.")


def test_mistake_count_is_hidden_without_class_labels(page, images, tmp_path):
    pd.DataFrame({"path": images[:2], "label": "flu"}).to_csv(tmp_path / "labels.csv", index=False)
    page.open_viewer(inputs=[tmp_path / "labels.csv"])
    page.wait_for_text("rows", "Label: flu")
    assert page.find_element("count-error").is_displayed()
    assert not page.find_element("count-mistake").is_displayed()

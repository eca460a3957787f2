import json
from pathlib import Path

import pytest
from selenium.webdriver.support.ui import WebDriverWait

from harness.cli import main
from tests import helpers
from tests.helpers import TINY_SPEECH, TINY_VISION, clip, fit, log_of, table_of, train
from tests.released.scenarios_v2 import copy

VISION = ["recipe=vision", *TINY_VISION, "data.batch_size=16", "trainer.max_steps=60"]
MARKUP = '=1+1 <img src=x onerror="document.title=1"> \'"&amp;é'
PHONE = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": True}


class Page:
    def __init__(self, browser, folder):
        self.browser = browser
        address = Path(folder, "report.html").absolute().as_uri()
        browser.get("about:blank")
        browser.get_log("performance"), browser.get_log("browser")
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", PHONE)
        browser.get(address)
        messages = (
            json.loads(each["message"])["message"] for each in browser.get_log("performance")
        )
        asked = {m["params"]["request"]["url"] for m in messages if "request" in m["params"]}
        assert {url for url in asked if not url.startswith("data:")} == {address}
        assert browser.get_log("browser") == []
        assert self.ask("document.documentElement.scrollWidth") <= PHONE["width"]
        assert self.ask("[...document.images].every(image => image.naturalWidth)")
        assert "could not be read" not in self.text("main")

    def ask(self, expression):
        return self.browser.execute_script(f"return {expression}")

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def text(self, selector):
        return "\n".join(each.text for each in self.all(selector))

    def click(self, selector):
        element = self.all(selector)[0]
        self.browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
        element.click()

    def download(self):
        place = {"behavior": "allow", "downloadPath": str(Path.cwd())}
        self.browser.execute_cdp_cmd("Browser.setDownloadBehavior", place)
        self.click("#download")
        WebDriverWait(None, 60).until(lambda _: Path("exclude.csv").exists())
        return table_of("exclude.csv")


def test_a_healthy_run_shows_its_score_its_curves_and_its_worst_images(browser):
    summary = train(*VISION, "heal.skip_checks=[all]", "optim.lr=0.02")
    page = Page(browser, "run")
    assert page.text("h1") == "The run was healthy"
    assert f"accuracy {summary['metrics']['accuracy']:.1%}" in page.text(".lead")
    assert len(page.all("#curves svg")) == 4
    assert len(page.all("#validation img")) == 18
    assert page.all(".confusions tbody tr")
    assert "harness train recipe=vision" in page.text("#record")


def test_a_healed_run_marks_its_rollback_and_the_mark_opens_the_evidence(browser):
    run = fit(helpers.on_calls({85}, helpers.nan_weight))
    page = Page(browser, run.run_dir)
    assert page.text("h1") == "The run was healed"
    assert page.all("#curves .line.discarded")
    assert page.all("#curves .band")
    assert "The experiments" not in page.text("#incidents")
    page.click("#curves a.incident path")
    WebDriverWait(browser, 30).until(lambda _: "The experiments" in page.text("#incidents"))
    for experiment in log_of(run, "incidents")[0]["evidence"]["tried"]:
        assert experiment in page.text("#incidents")


def test_a_failed_run_names_the_operation_and_the_line(browser):
    def loss(model, batch):
        return (model(batch[0]) - 100).sqrt().mean()

    helpers.failure_of(loss)
    page = Page(browser, "failed")
    assert "failed" in page.text("h1")
    assert f"sqrt at {__file__}:" in page.text(".lead")
    assert "return (model(batch[0]) - 100).sqrt().mean()" in page.text("#postmortem pre")
    assert "What to change" in page.text("header")


def test_clips_play_names_stay_text_and_the_downloaded_table_works_in_the_next_run(browser):
    rows = [clip(f"{n}.wav", "ab ba" if n % 2 else "b a") for n in range(24)]
    rows += [clip(f"{MARKUP}.wav", "ab" * 30), {"audio_filepath": "gone.wav", "text": "a"}]
    helpers.write_manifest("m.jsonl", rows)
    options = *TINY_SPEECH, "data.train=m.jsonl", "data.valid=m.jsonl", "trainer.max_steps=8"
    train(*options, "data.encoding=cp1251")
    page = Page(browser, "run")
    assert len(page.all("#left-out .group")) == 2
    assert f"{MARKUP}.wav" in page.text("#left-out .id")
    assert not page.all("img")
    assert page.all("#suspects mark")
    browser.execute_script("document.querySelector('#left-out audio').load()")
    page.ask("(document.querySelector('#left-out audio').preload = 'auto')")
    seconds = "document.querySelector('#left-out audio').duration"
    assert WebDriverWait(browser, 30).until(lambda _: page.ask(seconds)) == pytest.approx(
        0.5, abs=0.15
    )
    page.click("#suspects input")
    suspect = page.all("#suspects .id")[0].text
    assert {row["id"] for row in page.download()} == {f"'{MARKUP}.wav", "gone.wav", suspect}
    summary = train(*options, "data.encoding=cp1251", "data.exclude=exclude.csv", folder="next")
    assert (summary["quarantined"], summary["incidents"]) == (3, {})
    assert Page(browser, "next").text("#ticked") == "3"  # So that the table after this has them.


def test_a_sweeps_table_sorts_and_leads_to_its_runs(browser):
    swept = "-m", "optim.lr=1e-4,-1,0.03,2e-3", "hydra.sweep.dir=sweep"
    assert main(["train", *helpers.own_recipe(), *swept]) == 2
    page = Page(browser, "sweep")
    assert page.text("h1").startswith("Job 2 has the best loss")
    assert len(page.all("#settings .dots.main circle")) == 3
    assert "optim.lr=-1.0 is not valid" in page.text("#jobs li")
    assert "did not start" in Path("sweep/1/report.html").read_text("utf-8")
    page.click("th:nth-child(2) button")
    assert page.text("td:nth-child(2)").split() == ["-1", "0.0001", "0.002", "0.03"]
    page.click("th:nth-child(2) button")
    page.click("td a")
    WebDriverWait(browser, 30).until(lambda _: browser.current_url.endswith("/2/report.html"))


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("name", "title", "section"),
    [
        ("ctc_speech", "interrupted", "#left-out"),
        ("failed", "failed", "#postmortem"),
        ("own_model", "has learned little", "#suspects"),
        ("lightning", "healed", "#incidents"),
    ],
)
def test_a_run_of_the_last_release_gets_a_page(browser, name, title, section):
    folder = copy(name) / "run" if name == "lightning" else copy(name)
    assert main(["report", str(folder)]) == 0
    page = Page(browser, folder)
    assert title in page.text("h1")
    assert page.text(section)

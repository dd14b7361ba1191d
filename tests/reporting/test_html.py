import base64
import html
import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import pymc_newhyp as nh
from tests.lines import AWKWARD_NAMES, exact_posterior, fixed, flat_and_line, regression, table

SURVIVOR, REMOVED, RULED_OUT, SCORED, UNSCORED = AWKWARD_NAMES
# A page that shows the report in a frame of the given width, and writes down what it finds.
FRAME = """<meta charset="utf-8"><pre id="found"></pre>
<iframe style="width: %dpx; border: 0" srcdoc="%s" onload="
  const page = this.contentDocument, all = (selector) => [...page.querySelectorAll(selector)];
  found.textContent = JSON.stringify({
    overflow: all('html, .scroll').map((x) => x.scrollWidth - x.clientWidth),
    images: all('img').map((x) => x.naturalWidth),
    names: all('#weights .name').map((x) => x.textContent),
    markup: all('b, script').length,
    requests: this.contentWindow.performance.getEntriesByType('resource').length,
  })"></iframe>"""


def report(ensemble, folder):
    ensemble.report(folder / "report.html")
    return (folder / "report.html").read_text("utf-8")


def words(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())


@pytest.fixture(scope="module")
def page(eventful, tmp_path_factory):
    return report(eventful, tmp_path_factory.mktemp("report"))


def test_the_report_tells_the_story(eventful, page, pytestconfig):
    text = words(page)
    assert f"Not yet scored: {UNSCORED}" in text
    assert f"After 40 rows, {REMOVED} was removed" in text
    assert f"After 40 rows, {SCORED} was added, at a weight of 50.0%" in text
    assert f"its weight is {eventful.weights[SCORED]:.1%} after being scored on 40 rows" in text
    assert "Ruled out. No value of its parameters" in text
    assert f"Random seed {12345 + pytestconfig.getoption('--shift-seeds')}" in text
    assert f"pymc {pm.__version__}" in text


def test_a_newcomers_lead_is_its_log_bayes_factor(eventful, page):
    log_odds = eventful.log_weights[SCORED] - eventful.log_weights[SURVIVOR]
    side = "above" if log_odds > 0 else "below"
    assert f"{abs(log_odds):.1f} {side} that of {SURVIVOR}" in words(page)


def test_the_file_refers_to_nothing_outside_it(page):
    assert all(url.startswith("data:") for url in re.findall('(?:src|href)="([^"]*)', page))
    assert not re.search(r"https?:|url\(|@import|<script", page)


def test_names_are_text_in_the_pictures(page):
    picture = base64.b64decode(re.search('base64,([^"]*)', page)[1])
    assert set(AWKWARD_NAMES) <= set(ElementTree.fromstring(picture).itertext())


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.parametrize("width", [360, 1200])
def test_the_report_in_a_browser(eventful, page, tmp_path, width):
    (tmp_path / "frame.html").write_text(FRAME % (width, html.escape(page)), "utf-8")
    options = ["--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    command = ["chromium", *options, f"--user-data-dir={tmp_path}", tmp_path / "frame.html"]
    shown = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    found = json.loads(html.unescape(re.search('<pre id="found">(.*?)</pre>', shown)[1]))
    assert sorted(found["names"]) == sorted(eventful)
    assert len(found["images"]) == 4
    assert all(found["images"])
    assert not any(found["overflow"])
    assert found["markup"] == found["requests"] == 0


def test_estimates_are_those_of_the_exact_posterior(tmp_path):
    rows = table(30)
    shown = re.search(
        r"b_x (\S+) (\S+) to (\S+)", words(report(flat_and_line(rows), tmp_path))
    ).groups()
    mean, covariance = exact_posterior(rows, "line")
    exact = stats.norm.ppf([0.5, 0.05, 0.95], mean[1], np.sqrt(covariance[1, 1]))
    np.testing.assert_allclose(np.array(shown, float), exact, atol=0.03)


@pytest.mark.parametrize(("mean", "fits"), [(0.0, True), (1.0, False)])
def test_the_check_shows_a_model_that_does_not_fit(tmp_path, mean, fits):
    rows = pd.DataFrame({"y": np.random.default_rng(0).normal(size=500)})
    text = words(report(nh.Ensemble({"only": fixed(rows, mu=mean)}, random_seed=1), tmp_path))
    assert (int(re.search(r"in (\d+) of 16 bins", text)[1]) <= 4) == fits


def test_an_ensemble_with_nothing_to_show(rowless, tmp_path):
    text = words(report(rowless, tmp_path))
    assert "There is no check" in text
    assert "no parameters" in text


def test_replayed_and_untilted_newcomers(tmp_path):
    rows = table(30)
    ensemble = flat_and_line(rows).add("plane", regression(rows, ["x", "z"]), replay=True)
    text = words(report(ensemble.add("plain", regression(rows, ["z"]), strength=0), tmp_path))
    assert "as if it had been there from the start" in text
    assert "Its prior was left as it was" in text


def test_reporting_leaves_later_updates_as_they_were(tmp_path):
    reported, untouched, batch = flat_and_line(table(30)), flat_and_line(table(30)), table(200, 1)
    assert report(reported, tmp_path) == report(reported, tmp_path)
    pd.testing.assert_frame_equal(reported.update(batch).history, untouched.update(batch).history)

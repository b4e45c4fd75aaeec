"""The page of `summary --html`, in a real browser."""

import pytest
from playwright.sync_api import sync_playwright

from tests.support.processes import cli, program
from tests.support.records import BEGAN, DIVERGENCE, RankFile, job_with_a_slowdown

pytestmark = pytest.mark.servers

HOSTILE = "</title><script>document.title='run'</script><img src=x>{{ 7*7 }}" + "w" * 120
# Its own requests get no answer, since no name resolves.
QUIET = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)


@pytest.mark.parametrize("width", [1280, 360])
def test_it_opens_offline_fits_the_screen_and_shows_users_text_as_text(browser, tmp_path, width):
    text = {"run": HOSTILE, "host": HOSTILE, "info": {"model": HOSTILE}, "options": {HOSTILE: HOSTILE}}
    for began in (BEGAN, BEGAN + 1000):
        job_with_a_slowdown(tmp_path, HOSTILE, began, **text)
    for path in tmp_path.iterdir():  # it was preempted, so the second launch is a restart
        path.write_text(path.read_text().replace('"end",', '"end","ending":{"signal":"SIGTERM"},'))
    cli("summary", tmp_path, "--html", path := tmp_path / "page.html")
    page, requests, problems = browser.new_page(viewport={"width": width, "height": 740}, offline=True), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: problems.append(message.text))
    page.goto(path.as_uri())

    assert (requests, problems, page.locator("script, img").count()) == ([path.as_uri()], [], 0)
    assert page.title().startswith(HOSTILE)
    assert page.inner_text("body").count(HOSTILE) >= 8
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.inner_text("h1").startswith("MFU 33.3%")
    assert page.locator("h1").bounding_box()["y"] < 400
    headings = ["MFU over time", "Where the time went", "Ranks", "Findings", "Launches and set-up"]
    assert page.locator("h2").all_inner_texts() == headings
    (chart,) = page.locator("svg:visible").all()
    assert chart.locator(".series > *").count() == 2 + 2 + 1  # launches, drops and the restart
    assert min(label.bounding_box()["height"] for label in chart.locator(".axis text").all()) >= 11


@pytest.mark.parametrize("width", [1280, 360])
def test_a_comparison_shows_both_ledgers_side_by_side(browser, tmp_path, width):
    RankFile(tmp_path / "a", run=HOSTILE).train(10)
    RankFile(tmp_path / "b").train(10, other=0.25).write("samples", sightings=[["other", "running", HOSTILE, 20]])
    cli("compare", tmp_path / "a", tmp_path / "b", "--html", path := tmp_path / "page.html")
    page = browser.new_page(viewport={"width": width, "height": 740}, offline=True)
    page.goto(path.as_uri())
    assert (page.locator("script, img").count(), page.inner_text("h1")) == (0, "MFU 40.0% to 32.0%")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator(".pair tr:last-child td:not(.track)").all_inner_texts() == [HOSTILE, "0.0%", "20.0%", "-8.00"]


def test_the_loss_is_drawn_and_marked_where_it_was_not_finite(browser, tmp_path):
    file = RankFile(tmp_path).train(2, loss=4.0).train(1, loss="inf").train(3, loss=2.0).train(1, loss=1e300)
    file.write("findings", divergence=DIVERGENCE).wait(24)  # a gradient scaler skips every step from here on
    cli("summary", tmp_path, "--html", path := tmp_path / "page.html")
    page = browser.new_page(offline=True)
    page.goto(path.as_uri())
    chart = page.locator("[aria-label='The loss']:visible")
    (before, after), (blip, end) = (
        [each.bounding_box() for each in chart.locator(shape).all()] for shape in ("polyline", "rect")
    )
    assert before["x"] < blip["x"] < after["x"] < end["x"]
    assert end["width"] == pytest.approx(3 * blip["width"], rel=0.02)
    assert "20" in chart.locator("text").all_text_contents()  # the one huge loss does not set the scale
    assert "the loss was not finite" in page.inner_text("body").lower()

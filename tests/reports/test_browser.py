"""The page of a run, in headless Chromium."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import convnetlab as cnl

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
QUIET = "gpu", "quic", "background-networking", "component-update", "sync"
HOSTILE = '"><img src=x onerror="document.title=1">'

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")


@pytest.fixture(scope="module")
def visit():
    with sync_playwright() as playwright:
        arguments = [f"--disable-{feature}" for feature in QUIET]
        browser, faults = playwright.chromium.launch(executable_path=CHROMIUM, args=arguments), []

        def visit(run, width=1100):
            page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
            page.on("pageerror", lambda error: faults.append(error))
            page.on("console", lambda message: faults.append(message.text))
            page.goto((run.path / "report.html").as_uri())
            return page

        yield visit
        assert not faults


@pytest.fixture(scope="module", params=[2, 200])
def run(request, tmp_path_factory, tiny):
    names = np.array(
        [HOSTILE, *(f"a rather long name for class {n}" for n in range(1, request.param))]
    )
    labels, rng = np.arange(1000) % request.param, np.random.default_rng(0)
    images = rng.integers(0, 256, (1000, 8, 8), np.uint8)
    return cnl.fit((images, names[labels]), **tiny, out=tmp_path_factory.mktemp("run"))


def shown(page):
    figures = page.locator("#pictures figure:visible").all()
    return [
        (int(f.get_attribute("data-truth")), int(f.get_attribute("data-answer"))) for f in figures
    ]


def test_the_first_screen_has_the_verdict_and_the_advice(visit, run):
    page = visit(run)
    assert page.title() == "arrays · convnetlab"
    assert f"{run.metrics['accuracy']:.1%}" in page.inner_text(".lead")
    assert "Do not rely on this model yet" in page.inner_text(".advice")
    box = page.locator(".advice").bounding_box()
    assert box["y"] + box["height"] < 800


def test_a_cell_shows_its_images_and_the_menu_a_classs_mistakes(visit, run):
    page, evidence = visit(run), run.evidence
    answers = evidence.test.outputs.argmax(1)
    cells = list(zip(evidence.test.labels.tolist(), answers.tolist(), strict=True))
    truth, answer = next(cell for cell in cells if cell[0] != cell[1])
    page.click(f'.matrix [data-cell="{truth} {answer}"]')
    count = cells.count((truth, answer))
    assert shown(page) == [(truth, answer)] * min(24, count)
    assert page.inner_text("#status") == f"Showing {min(24, count)} of {count}."
    page.select_option("#answer", "wrong")
    if page.is_visible("#more"):
        page.click("#more")
    assert sorted(shown(page)) == sorted(cell for cell in cells if cell[0] == truth != cell[1])


def test_saliency_is_switched_off_and_on(visit, run):
    page = visit(run)
    for is_shown in (False, True):
        page.set_checked("#show-maps", is_shown)
        assert page.locator(".overlay").first.is_visible() == is_shown


@pytest.mark.parametrize(("width", "media"), [(360, "screen"), (700, "print")])
def test_nothing_is_wider_than_a_phone_or_a_sheet_of_paper(visit, run, width, media):
    page = visit(run, width)
    page.emulate_media(media=media)
    assert page.evaluate("document.documentElement.scrollWidth") <= width

import shutil
from html.parser import HTMLParser

import numpy as np

import convnetlab as cnl

HOSTILE = ("<b>x</b>", '"><script>alert(1)</script>', "$\\frac$ 猫")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text.append(text.strip())

    def count(self, name):
        return sum(tag == name for tag, _ in self.tags)

    def is_self_contained(self):
        links = [
            value for _, attrs in self.tags for k, value in attrs.items() if k in {"src", "href"}
        ]
        return links and all(link.startswith(("data:", "#")) for link in links)


def test_a_runs_page_shows_its_results_and_keeps_names_as_text(stripes, tiny):
    images, labels = stripes(50, side=8, noise=400)
    names = np.array(HOSTILE)[np.unique(labels, return_inverse=True)[1]]
    run = cnl.fit((images, names), **tiny, out="run")
    page, (low, high) = Page(run.path / "report.html"), run.metrics["interval"]
    assert {f"{run.metrics['accuracy']:.1%}", f"{low:.1%} to {high:.1%}", *HOSTILE} <= set(
        page.text
    )
    assert page.count("script") == 1
    assert page.is_self_contained()


def test_the_page_comes_again_from_stored_results_alone(stored_run, tmp_path):
    shutil.copytree(stored_run, "run", ignore=shutil.ignore_patterns("report.html", "model.*"))
    assert cnl.report("run").read_bytes() == (stored_run / "report.html").read_bytes()


def test_many_classes_make_a_small_page(tiny):
    images = np.random.default_rng(0).integers(0, 256, (1000, 4, 4), np.uint8)
    page = cnl.report(cnl.fit((images, np.arange(1000) % 200), **tiny), out="page.html")
    assert page.stat().st_size < 1_000_000


def test_a_studys_page(hard_data, tiny, tmp_path):
    plan = {"question": HOSTILE[1], "base": tiny, "variants": {name: {} for name in HOSTILE}}
    cnl.study(plan, hard_data, seeds=2, out="study")
    written = (tmp_path / "study/report.html").read_bytes()
    page = Page(cnl.report("study"))
    assert {*HOSTILE, "no clear effect", "First-layer filters"} <= set(page.text)
    assert page.count("img") == 3 * (1 + 4)  # a curve and four filters each
    assert page.is_self_contained()
    assert (tmp_path / "study/report.html").read_bytes() == written

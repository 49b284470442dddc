import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from padless.report.page import render_page
from padless.report.plots import KIND_COLOURS, curves, layout_picture
from padless.report.runs import LoggedRun

SHORT, LONG = [["prompt", 3], ["response", 1]], [["prompt", 3], ["response", 7]]
PICTURE = {
    "global": [[LONG], [[["pad", 6], *SHORT]]],
    "per_microbatch": [[LONG], [SHORT]],
    "packed": [[LONG + SHORT]],
    "shared_prefix": [[[["shared", 3], ["response", 7], ["response", 1]]]],
}
METRICS = [{"step": 1, "padding/ratio": 0.3, "train/loss": 2.0, "perf/tokens_per_s": 50}]
RUN = LoggedRun(Path("run"), "sft", [], "packed", PICTURE, METRICS, [], "first")


class Page(HTMLParser):
    def __init__(self, *runs):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(render_page(list(runs)))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_the_page_plots_each_run_and_fetches_nothing():
    page = Page(RUN, replace(RUN, label="second"))
    lines = {value for name, value in page.attributes if name == "id" and value.startswith("run-")}
    plots = ("padding-ratio", "train-loss", "perf-tokens_per_s")
    assert lines == {f"run-{number}-{plot}" for number in (0, 1) for plot in plots}
    assert page.text.count("20 positions, 30% padding") == 1
    assert all(value.startswith("#") for name, value in page.attributes if name.endswith(("href", "src")))
    assert not {"script", "link", "img"} & set(page.tags)


def test_users_text_stays_text():
    text = '"></code><script>alert(1)</script> $x^$ {{ 1 }} &amp; \x1b[2J \ud800'
    samples = [
        {"step": 1, "prompt": prompt, "completion": text, "reward": 0.5}
        for prompt in (text, [{"role": text, "content": text}])
    ]
    page = Page(LoggedRun(Path(text), text, [text], text, PICTURE, METRICS, samples, text))
    assert "script" not in page.tags
    shown = text.replace("\x1b", r"\x1b").replace("\ud800", r"\ud800")
    assert page.text.count(shown) == page.text.count("alert") >= 9


def test_a_position_has_one_area_in_every_layout():
    areas = {}
    for name, panel in zip(PICTURE, ElementTree.fromstring(layout_picture(PICTURE)).findall("{*}g")):
        for kind, colour in KIND_COLOURS.items():
            for path in panel.findall(f"{{*}}path[@fill='{colour}']"):
                sides = re.findall(r"h([\d.]+)v([\d.]+)", path.get("d"))
                areas[name, kind] = sum(float(width) * float(height) for width, height in sides)
    positions = {key: area / areas["packed", "response"] * 8 for key, area in areas.items()}
    assert positions == pytest.approx(
        {(name, "response"): 8 for name in PICTURE}
        | {(name, "prompt"): 6 for name in ("global", "per_microbatch", "packed")}
        | {("global", "pad"): 6, ("shared_prefix", "shared"): 3}
    )


def test_a_step_with_nothing_computed_can_be_drawn():
    assert layout_picture({name: [] for name in PICTURE}).count("0 positions") == 4


def test_a_long_run_makes_a_small_plot():
    assert len(curves("loss", [{step: step * 7919 % 101 for step in range(50_000)}])) < 40_000

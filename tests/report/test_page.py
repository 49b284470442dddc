"""The HTML page and its layout picture."""

import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from padless.report.layout_picture import KIND_COLOURS, draw_layout_picture
from padless.report.page import render_page
from padless.report.runs import LoggedRun

SHORT, LONG = [["prompt", 3], ["response", 1]], [["prompt", 3], ["response", 7]]
PICTURE = {
    "global": [[LONG], [[["pad", 6], *SHORT]]],
    "per_microbatch": [[LONG], [SHORT]],
    "packed": [[LONG + SHORT]],
    "shared_prefix": [[[["shared", 3], ["response", 7], ["response", 1]]]],
}
METRICS = [{"step": n, "padding/ratio": 0.3 / n, "train/loss": 2 / n, "time/step": n} for n in (1, 2)]
RUN = LoggedRun(Path("run"), "sft", [], "packed", PICTURE, METRICS, [], "first")


class Page(HTMLParser):
    def __init__(self, *runs):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.html = render_page(list(runs))
        self.feed(self.html)
        self.charts, self.constants = (
            [value for name, value in self.attributes if name == kind]
            for kind in ("data-chart", "data-constant")
        )

    def chart(self, name):
        figure = self.html.split(f'data-chart="{name}"')[1]
        return ElementTree.fromstring(re.search(r'<div class="frame">(.*?)</div>', figure)[1])

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_the_page_plots_each_run_and_loads_nothing_from_the_network():
    page = Page(RUN, replace(RUN, label="second"))
    assert page.charts == ["train/loss", "padding/ratio", "time/step"]
    for name in page.charts:
        assert [line.get("class") for line in page.chart(name).findall("g")] == ["run run-0", "run run-1"]
    assert page.text.count("20 positions, 30% padding") == 1
    assert all(value.startswith("#") for name, value in page.attributes if name.endswith(("href", "src")))
    assert not {"script", "link", "img"} & set(page.tags)


def test_user_text_is_escaped():
    text = '"></code><script>alert(1)</script> $x^$ {{ 1 }} &amp; \x1b[2J \ud800'
    samples = [
        {"step": 1, "prompt": prompt, "completion": text, "reward": 0.5}
        for prompt in (text, [{"role": text, "content": text}])
    ]
    page = Page(LoggedRun(Path(text), text, [text], text, PICTURE, METRICS, samples, text))
    assert "script" not in page.tags
    shown = text.replace("\x1b", r"\x1b").replace("\ud800", r"\ud800")
    assert page.text.count(shown) == page.text.count("alert") >= 9


def test_a_token_has_the_same_area_in_every_panel_of_the_padding_picture():
    areas = {}
    for name, panel in zip(PICTURE, ElementTree.fromstring(draw_layout_picture(PICTURE)).findall("{*}g")):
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


def test_the_padding_picture_can_be_drawn_for_a_step_with_no_tokens():
    assert draw_layout_picture({name: [] for name in PICTURE}).count("0 positions") == 4


def test_the_chart_of_a_very_long_run_is_downsampled_to_a_small_svg():
    metrics = [{"step": step, "train/loss": step * 7919 % 101} for step in range(20_000)]
    assert len(ElementTree.tostring(Page(replace(RUN, metrics=metrics)).chart("train/loss"))) < 5000


def test_names_of_metrics_and_settings_are_escaped():
    text = '"><script>alert(1)<\\script>'
    keys = [text, f"eval/{text}/loss", f"mix/{text}/share", f"eval/{text}"]
    runs = [
        replace(
            RUN,
            overrides=[f"{text}={n}"],
            metrics=[{"step": step, f"train/{text}": 1} | dict.fromkeys(keys, n * step) for step in (1, 2)],
            config={"checkpoint": {"best": keys[-1]}},
        )
        for n in (1, 2)
    ]
    page = Page(*runs)
    assert "script" not in page.tags and f"Share of {text}" in page.text
    assert set(page.charts) == {*keys, f"eval/{text} by {text}"} and page.constants == [f"train/{text}"]

"""`report.html`: one file, with no script and nothing to fetch."""

from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from padless.logging.dialogue import message_parts
from padless.report.plots import curves, layout_picture, run_style
from padless.report.runs import LoggedRun, shared_overrides
from padless.report.table import columns
from padless.terminal import printable

MOST_PICTURES = 4
SECTIONS = {
    "Padding": {"padding/ratio": "Padding ratio", "padding/computed_tokens": "Positions computed"},
    "Learning": {
        "reward/mean": "Reward",
        "eval/reward": "Held-out reward",
        "train/loss": "Loss",
        "eval/loss": "Held-out loss",
        "train/accuracy": "Preference accuracy",
        "eval/accuracy": "Held-out preference accuracy",
    },
    "Episodes": {
        "rollout/turns": "Turns",
        "eval/turns": "Held-out turns",
        "env/tool_calls": "Tool calls",
        "eval/tool_calls": "Held-out tool calls",
        "env/tool_errors": "Tool errors",
        "eval/tool_errors": "Held-out tool errors",
    },
    "Throughput": {
        "perf/tokens_per_s": "Real tokens a second",
        "time/step": "Seconds a step",
        "time/environment": "Seconds in the environment",
    },
}


def render_page(runs: list[LoggedRun]) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["turns"] = _turns
    environment.filters["parts"] = message_parts
    template = environment.from_string((files("padless.report") / "page.html.jinja").read_text("utf-8"))
    html = template.render(
        runs=runs,
        recipes=sorted({run.recipe for run in runs} - {""}),
        shared=shared_overrides(runs),
        columns=columns(runs),
        run_style=run_style,
        pictures=_pictures(runs),
        sections={
            name: _plots(runs, titles, from_zero=name != "Learning") for name, titles in SECTIONS.items()
        },
    )
    return printable(html)


def _plots(runs: list[LoggedRun], titles: dict[str, str], from_zero: bool) -> list[tuple[str, str, Markup]]:
    plots = []
    counts = (key for key in titles if "/tool_" in key)
    uses_tools = any(any(run.series(key).values()) for key in counts for run in runs)
    for key, title in titles.items():
        series = [run.series(key) for run in runs]
        if any(series) and (uses_tools or "/tool_" not in key):
            percent = key.endswith(("ratio", "accuracy"))
            plots.append((title, key, Markup(curves(key.replace("/", "-"), series, from_zero, percent))))
    return plots


def _pictures(runs: list[LoggedRun]) -> list[tuple[list[int], Markup]]:
    """Each different picture once, with the numbers of the runs that it is true of."""
    pictures = [run.picture for run in runs]
    different = [
        picture for number, picture in enumerate(pictures) if picture and picture not in pictures[:number]
    ]
    return [
        ([number for number, each in enumerate(pictures) if each == picture], Markup(layout_picture(picture)))
        for picture in different[:MOST_PICTURES]
    ]


def _turns(prompt: Any) -> list[tuple[str, Any]]:
    if not isinstance(prompt, list):
        return [("", prompt)]
    return [(message.get("role", ""), message.get("content") or "") for message in prompt]

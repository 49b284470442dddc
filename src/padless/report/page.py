"""`report.html`: one file, with no script and nothing to fetch."""

from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from padless.logging.dialogue import message_parts
from padless.report.charts import arrange, comparisons
from padless.report.plots import layout_picture
from padless.report.ranking import rank, summary, why_not_ranked
from padless.report.runs import LoggedRun, shared_overrides
from padless.report.styles import run_styles
from padless.report.table import columns, headline_columns
from padless.report.varied import Setting, compares_speed, varied
from padless.terminal import printable

MOST_PICTURES = 4


def render_page(runs: list[LoggedRun]) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["turns"] = _turns
    environment.filters["parts"] = message_parts
    template = environment.from_string((files("padless.report") / "page.html.jinja").read_text("utf-8"))

    settings = varied(runs)
    ranking = rank(runs, settings)
    best = ranking.best if ranking else []
    styles = run_styles(len(runs), settings, best)
    cost_first = compares_speed(settings) or not headline_columns(runs)  # a dry run learns nothing
    lead, sections = arrange(runs, styles, cost_first)
    html = template.render(
        runs=runs,
        recipes=sorted({run.recipe for run in runs} - {""}),
        shared=shared_overrides(runs),
        settings=settings,
        short_labels=_short_labels(runs, settings),
        ranking=ranking,
        why_not_ranked=why_not_ranked(runs, settings),
        best=best,
        summary=summary(ranking, runs) if ranking else "",
        columns=columns(runs),
        styles=styles,
        cost_first=cost_first,
        lead=(comparisons(ranking, settings, styles) if ranking else []) + lead,
        sections=sections,
        pictures=_pictures(runs),
    )
    return printable(html)


def _short_labels(runs: list[LoggedRun], settings: list[Setting]) -> list[str]:
    """`lr=0.001 rank=8`, so that a grid's key leaves room for the charts. The title has the whole keys."""
    labels = [run.label for run in runs]
    names = {setting.key: setting.key.rpartition(".")[2] for setting in settings}
    if 1 < len(names) == len(set(names.values())):
        for key, name in names.items():
            labels = [f" {label}".replace(f" {key}=", f" {name}=").lstrip() for label in labels]
    return labels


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

"""Which run did best, by the figure that suits what the runs differ in."""

import math
from dataclasses import dataclass

from padless.config.headline import TRAINING
from padless.report.metrics import title_of
from padless.report.runs import LoggedRun
from padless.report.table import Column, cost_columns, headline_columns, positions_a_token
from padless.report.varied import Setting, compares_speed

# Settings that can change what a figure measures, and so what a higher or lower one means.
HELD_OUT_ROWS = ("data", "data.path", "data.eval_path", "data.eval_fraction", "eval.max_examples")
OTHER_ROWS = (
    "The runs were evaluated on different held-out rows, so they are not ranked. Give them the same "
    "data.eval_path, eval.max_examples and data.max_length."
)
REDEFINES = {
    "loss": ("recipe", "loss", "teacher", "on_policy", "rollout.temperature"),
    "reward": ("reward", "env", "data.columns.answer", "eval.temperature", "eval.max_new_tokens"),
    "accuracy": ("recipe",),
}


@dataclass(frozen=True)
class Ranking:
    column: Column
    title: str  # of the figure
    word: str  # for a run that wins
    figures: dict[int, float]  # of the runs that are ranked
    best: list[int]  # several if they tie, and none if all do
    caveats: list[str]


def rank(runs: list[LoggedRun], settings: list[Setting]) -> Ranking | None:
    """None for one run, and for runs that are judged by different figures or on different rows."""
    costs = {column.key: column for column in cost_columns(runs)}
    headlines = headline_columns(runs)
    if headlines and not compares_speed(settings):
        if len(headlines) > 1 or why_not_ranked(runs, settings):
            return None
        column, word = headlines[0], "best"
        title, caveats = title_of(column.key), _caveats(column.key, settings, runs)
    elif "perf/tokens_per_s" in costs:  # not by seconds a step: another sampler draws other rows
        column, title, word, caveats = costs["perf/tokens_per_s"], "Real tokens a second", "fastest", []
    elif "padding/computed_tokens" in costs:  # dry runs
        column, title, word, caveats = (
            positions_a_token(runs),
            "Positions for each real token",
            "least work",
            [],
        )
    else:
        return None

    figures = {n: x for n, x in enumerate(column.values) if x is not None and math.isfinite(x)}
    if len(runs) == 1 or not figures:
        return None
    if not (ranked := {n: x for n, x in figures.items() if not runs[n].status}):
        ranked = figures
        caveats.append("None of the ranked runs has finished.")
    winner = (min if column.lower_is_better else max)(ranked.values())
    best = [n for n, x in ranked.items() if math.isclose(x, winner, rel_tol=1e-6)]
    if column.key == "eval/accuracy" and len(fewer := _lowest_loss(runs, best, settings)) < len(best):
        best = fewer
        caveats.append("Of equal accuracies, the lowest held-out loss wins.")
    if len(ranked) < len(figures):
        caveats.append("Runs that did not finish are not ranked.")
    return Ranking(column, title, word, ranked, [] if len(best) == len(runs) else best, caveats)


def why_not_ranked(runs: list[LoggedRun], settings: list[Setting]) -> str | None:
    """Of runs that would be ranked by one held-out figure."""
    digests = set(map(_rows_behind_headline, runs)) - {None}
    return OTHER_ROWS if len(digests) > 1 and not compares_speed(settings) else None


def _rows_behind_headline(run: LoggedRun) -> str | None:
    if not run.headline or run.headline.key in TRAINING:
        return None
    name = run.headline.key.removeprefix("eval/").rpartition("/")[0]
    return run.held_out_rows.get(name) or run.held_out_rows.get("")


def summary(ranking: Ranking, runs: list[LoggedRun]) -> str:
    column = ranking.column
    if not ranking.best:
        return f"No difference. {ranking.title}: {column.cells[0]} in every run."
    first, *tied = ranking.best
    ties = f", tied with {len(tied)} more" if tied else ""
    series = runs[first].series(column.key)
    has_start = 0 in series and len(series) > 1 and not runs[first].comparable_from
    change = f", from {series[0]:{column.style}} before training" if has_start else ""
    winner = f"{ranking.word.capitalize()}: {runs[first].label}{ties}."
    return f"{winner} {ranking.title}: {column.cells[first]}{change}."


def _lowest_loss(runs: list[LoggedRun], tied: list[int], settings: list[Setting]) -> list[int]:
    """Accuracies often tie, on few pairs or at 100%."""
    losses = {n: [math.inf, *runs[n].series("eval/loss").values()][-1] for n in tied}
    if any(setting.is_under(*REDEFINES["loss"]) for setting in settings):
        return tied
    return [n for n in tied if math.isclose(losses[n], min(losses.values()), rel_tol=1e-4)]


def _changes_the_set(key: str, same_rows: bool) -> bool:
    """A source's weight changes only what is trained on."""
    of_a_part = key.startswith(("data.sources.", "eval.sets.")) and not key.endswith(".weight")
    return of_a_part or (key in HELD_OUT_ROWS and not same_rows)


def _caveats(key: str, settings: list[Setting], runs: list[LoggedRun]) -> list[str]:
    caveats = ["No run has a held-out figure, so this is the end of training."] * (key in TRAINING)
    names = [name for figure, names in REDEFINES.items() if figure in key for name in names]
    same_rows = all(map(_rows_behind_headline, runs))  # earlier releases did not record them
    if keys := [
        each.key for each in settings if each.is_under(*names) or _changes_the_set(each.key, same_rows)
    ]:
        caveats.append(f"The runs differ in {', '.join(keys)}, which can change what this figure measures.")
    return caveats

"""The settings in which runs differ: what kind they are, and the order that they put the runs in."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from padless.config.tree import get_nested
from padless.layout.padding_stats import work_per_distinct_token
from padless.logging.headline import TRAINING_METRICS, lower_is_better
from padless.report.metrics import metric_title
from padless.report.runs import LoggedRun

# A name stands for itself and for every key under it.
SPEED = (
    *("padding", "sampler", "microbatch", "distributed", "engine", "assume", "rollout.cache_gib"),
    *("train.precision", "train.compile", "train.gradient_checkpointing"),
)
BOOKKEEPING = ("logger", "checkpoint.every", "checkpoint.keep", "eval.every", "engine.url")


@dataclass(frozen=True)
class VariedSetting:
    key: str
    values: list[str]  # one a run

    @property
    def is_seed(self) -> bool:
        return self.key.rpartition(".")[2] == "seed"

    @property
    def numbers(self) -> list[float | None]:
        return list(map(_number, self.values))

    @property
    def is_numeric(self) -> bool:
        """Whether its values have an order that means something. One of them may be null."""
        return not self.is_seed and len(set(self.numbers) - {None}) > 1

    @property
    def places(self) -> list[int]:
        """Of each run's value among the different ones: numbers rising, then words as they came."""
        values = [text if number is None else number for text, number in zip(self.values, self.numbers)]
        order = sorted(dict.fromkeys(values), key=lambda value: math.inf if isinstance(value, str) else value)
        return list(map(order.index, values))

    def is_under(self, *names: str) -> bool:
        return any(f"{self.key}.".startswith(f"{name}.") for name in names)


def find_varied_settings(runs: list[LoggedRun]) -> list[VariedSetting]:
    """In the order of the command line. A run that did not override a key has its config's value."""
    given = [dict(map(_key_and_value, run.overrides)) for run in runs]
    settings = [VariedSetting("recipe", [run.recipe for run in runs])] + [
        VariedSetting(key, [own.get(key, _configured(run.config, key)) for run, own in zip(runs, given)])
        for key in dict.fromkeys(key for own in given for key in own)
    ]
    return [each for each in settings if any(each.places) and not each.is_under(*BOOKKEEPING)]


def sort_runs(runs: list[LoggedRun]) -> list[LoggedRun]:
    places = [setting.places for setting in find_varied_settings(runs)]
    return [runs[n] for n in sorted(range(len(runs)), key=lambda n: [each[n] for each in places])]


def compares_speed(settings: list[VariedSetting]) -> bool:
    """Seeds only repeat a comparison."""
    compared = [setting for setting in settings if not setting.is_seed]
    return bool(compared) and all(setting.is_under(*SPEED) for setting in compared)


def group_runs(settings: list[VariedSetting], apart_from: VariedSetting) -> list[int]:
    """A number for each run, equal for the runs that differ in that one setting alone."""
    others = [setting.places for setting in settings if setting is not apart_from]
    rest = [tuple(places[run] for places in others) for run in range(len(apart_from.values))]
    return list(map(sorted(set(rest)).index, rest))


def _key_and_value(override: str) -> tuple[str, str]:
    key, _, value = override.partition("=")
    return key.lstrip("+~"), value


def _configured(config: Any, key: str) -> str:
    found = get_nested(config, tuple(key.split(".")))
    value = found.get("name") if isinstance(found, dict) else found  # a group's option
    return "(not set)" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _number(text: str) -> float | None:
    try:
        return number if math.isfinite(number := float(text)) else None
    except ValueError:
        return None


# MERGED: The figures that compare runs, the same in the terminal and on the page.

Reduce = Callable[[list[float]], float]


@dataclass(frozen=True)
class TableColumn:
    heading: str
    values: list[float | None]  # one a run
    style: str
    key: str = ""  # the metric that it sums up
    lower_is_better: bool = True

    @property
    def cells(self) -> list[str]:
        return ["-" if value is None else format(value, self.style) for value in self.values]


def table_columns(runs: list[LoggedRun]) -> list[TableColumn]:
    """Those that at least one of the runs has a figure for, starting with what the runs compare."""
    learning = headline_columns(runs)
    if [column.key for column in learning] != ["eval/loss"]:
        learning = [column for column in learning if column.key != "eval/loss"]
        learning += _filled(_column(runs, "eval loss", "eval/loss", lambda values: values[-1], ".4f"))
    steps = _filled(_column(runs, "steps", "step", max, ",.0f"))
    if compares_speed(find_varied_settings(runs)):
        return steps + cost_columns(runs) + learning
    return learning + steps + cost_columns(runs)


def headline_columns(runs: list[LoggedRun]) -> list[TableColumn]:
    """One, unless the runs are judged by different figures. Training's count only if nothing was held out."""
    keys = list(dict.fromkeys(run.headline.key for run in runs if run.headline))
    return [
        TableColumn(
            "train reward" if key == "reward/mean" else key.replace("/", " "),
            [run.headline.value if run.headline and run.headline.key == key else None for run in runs],
            ".4f",
            key,
            lower_is_better(key),
        )
        for key in [key for key in keys if key not in TRAINING_METRICS] or keys
    ]


def cost_columns(runs: list[LoggedRun]) -> list[TableColumn]:
    positions = _column(runs, "positions", "padding/computed_tokens", sum, ",.0f")
    pads = _column(runs, "pads", "padding/pad_tokens", sum, ",.0f")
    ratios = [
        pad / total if total and pad is not None else None
        for pad, total in zip(pads.values, positions.values)
    ]
    return _filled(
        TableColumn("padding", ratios, ".1%"),
        positions,
        TableColumn("x limit", list(map(_work_per_distinct_token, runs)), ".2f"),
        _column(runs, "s/step", "time/step", statistics.median, ".3f"),  # the first step pays for warming up
        TableColumn("tokens/s", list(map(_tokens_per_second, runs)), ",.0f", "perf/tokens_per_s", False),
        _column(runs, "peak GiB", "perf/peak_memory_gib", max, ".2f"),
    )


def positions_per_token(runs: list[LoggedRun]) -> TableColumn:
    """Runs whose samplers drew other rows have other totals, so work is compared for each real token."""
    computed, real = (_column(runs, "", f"padding/{name}_tokens", sum, "") for name in ("computed", "real"))
    ratios = [done / given if done and given else None for done, given in zip(computed.values, real.values)]
    return TableColumn("positions a token", ratios, ".3f", computed.key)


def _tokens_per_second(run: LoggedRun) -> float | None:
    """Real tokens over seconds, without the first step unless it is the only one."""
    seconds, rates = run.series("time/step"), run.series("perf/tokens_per_s")
    tokens = {step: rates[step] * seconds[step] for step in rates.keys() & seconds.keys()}
    tokens |= run.series("padding/real_tokens")
    steps = [step for step in seconds if step in tokens]
    steps = steps[1:] or steps
    total = sum(seconds[step] for step in steps)
    return sum(tokens[step] for step in steps) / total if total else None


def _column(runs: list[LoggedRun], heading: str, key: str, reduce: Reduce, style: str) -> TableColumn:
    series = [list(run.logged.get(key, {}).values()) for run in runs]
    return TableColumn(heading, [reduce(values) if values else None for values in series], style, key)


def _filled(*table: TableColumn) -> list[TableColumn]:
    return [column for column in table if any(value is not None for value in column.values)]


def _work_per_distinct_token(run: LoggedRun) -> float | None:
    """Over the steps that count distinct tokens, which those of an earlier release do not."""
    series = [run.series(f"padding/{name}_tokens") for name in ("computed", "repeated", "distinct")]
    if not (steps := series[-1]):
        return None
    return work_per_distinct_token(*(sum(each.get(step, 0) for step in steps) for each in series))


# MERGED: Which run did best, by the figure that suits what the runs differ in.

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
    column: TableColumn
    title: str  # of the figure
    word: str  # for a run that wins
    figures: dict[int, float]  # of the runs that are ranked
    best: list[int]  # several if they tie, and none if all do
    caveats: list[str]


def rank_runs(runs: list[LoggedRun], settings: list[VariedSetting]) -> Ranking | None:
    """None for one run, and for runs that are judged by different figures or on different rows."""
    costs = {column.key: column for column in cost_columns(runs)}
    headlines = headline_columns(runs)
    if headlines and not compares_speed(settings):
        if len(headlines) > 1 or why_not_ranked(runs, settings):
            return None
        column, word = headlines[0], "best"
        title, caveats = metric_title(column.key), _caveats(column.key, settings, runs)
    elif "perf/tokens_per_s" in costs:  # not by seconds a step: another sampler draws other rows
        column, title, word, caveats = costs["perf/tokens_per_s"], "Real tokens a second", "fastest", []
    elif "padding/computed_tokens" in costs:  # dry runs
        column, title, word, caveats = (
            positions_per_token(runs),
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


def why_not_ranked(runs: list[LoggedRun], settings: list[VariedSetting]) -> str | None:
    """Of runs that would be ranked by one held-out figure."""
    digests = set(map(_rows_behind_headline, runs)) - {None}
    return OTHER_ROWS if len(digests) > 1 and not compares_speed(settings) else None


def _rows_behind_headline(run: LoggedRun) -> str | None:
    if not run.headline or run.headline.key in TRAINING_METRICS:
        return None
    name = run.headline.key.removeprefix("eval/").rpartition("/")[0]
    return run.held_out_rows.get(name) or run.held_out_rows.get("")


def summarize_ranking(ranking: Ranking, runs: list[LoggedRun]) -> str:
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


def _lowest_loss(runs: list[LoggedRun], tied: list[int], settings: list[VariedSetting]) -> list[int]:
    """Accuracies often tie, on few pairs or at 100%."""
    losses = {n: [math.inf, *runs[n].series("eval/loss").values()][-1] for n in tied}
    if any(setting.is_under(*REDEFINES["loss"]) for setting in settings):
        return tied
    return [n for n in tied if math.isclose(losses[n], min(losses.values()), rel_tol=1e-4)]


def _changes_the_set(key: str, same_rows: bool) -> bool:
    """A source's weight changes only what is trained on."""
    of_a_part = key.startswith(("data.sources.", "eval.sets.")) and not key.endswith(".weight")
    return of_a_part or (key in HELD_OUT_ROWS and not same_rows)


def _caveats(key: str, settings: list[VariedSetting], runs: list[LoggedRun]) -> list[str]:
    caveats = ["No run has a held-out figure, so this is the end of training."] * (key in TRAINING_METRICS)
    names = [name for figure, names in REDEFINES.items() if figure in key for name in names]
    same_rows = all(map(_rows_behind_headline, runs))  # earlier releases did not record them
    if keys := [
        each.key for each in settings if each.is_under(*names) or _changes_the_set(each.key, same_rows)
    ]:
        caveats.append(f"The runs differ in {', '.join(keys)}, which can change what this figure measures.")
    return caveats

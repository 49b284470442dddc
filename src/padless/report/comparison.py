"""Compares runs: the settings in which they differ, the table of their results, and which run did best."""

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

# Config keys that affect speed but not what is learned. In this and the following lists, a key also stands
# for every key under it.
SPEED_KEYS = (
    *("padding", "sampler", "microbatch", "distributed", "engine", "assume", "rollout.cache_gib"),
    *("train.precision", "train.compile", "train.gradient_checkpointing"),
)
IGNORED_KEYS = ("logger", "checkpoint.every", "checkpoint.keep", "eval.every", "engine.url")
# Maps a word in a metric's name to the config keys that change what such a metric measures.
REDEFINING_KEYS = {
    "loss": ("recipe", "loss", "teacher", "on_policy", "rollout.temperature"),
    "reward": ("reward", "env", "data.columns.answer", "eval.temperature", "eval.max_new_tokens"),
    "accuracy": ("recipe", "loss.name"),
}

# The config keys that may change which examples are held out for evaluation.
EVAL_DATA_KEYS = ("data", "data.path", "data.eval_path", "data.eval_fraction", "eval.max_examples")


@dataclass(frozen=True)
class VariedSetting:
    """A config key in which the runs differ, with each run's value."""

    key: str
    values: list[str]

    @property
    def is_seed(self) -> bool:
        return self.key.rpartition(".")[2] == "seed"

    @property
    def numbers(self) -> list[float | None]:
        """Each run's value as a finite number, or None if it is not one."""
        return list(map(_parse_number, self.values))

    @property
    def is_numeric(self) -> bool:
        """Whether the runs' values can be plotted on an axis, which takes at least two different numbers.

        Other values, such as null, may be among them. A seed is never plotted.
        """
        return not self.is_seed and len(set(self.numbers) - {None}) > 1

    @property
    def indices(self) -> list[int]:
        """The rank of each run's value among the distinct values, with numbers first and text last.

        For example, the values `["8", "null", "2", "8"]` give `[1, 2, 0, 1]`.
        """
        values = [text if number is None else number for text, number in zip(self.values, self.numbers)]
        order = sorted(dict.fromkeys(values), key=lambda value: math.inf if isinstance(value, str) else value)
        return list(map(order.index, values))

    def is_under(self, *keys: str) -> bool:
        """Return whether this setting's config key is one of `keys`, or is nested under one."""
        return any(f"{self.key}.".startswith(f"{key}.") for key in keys)


def find_varied_settings(runs: list[LoggedRun]) -> list[VariedSetting]:
    """Return the settings in which the runs differ: the recipe, and overridden config keys.

    The keys are in command-line order. A run that did not override a key gets the value from its saved
    config.
    """
    overrides = [dict(map(_parse_override, run.overrides)) for run in runs]
    settings = [VariedSetting("recipe", [run.recipe for run in runs])]
    for key in dict.fromkeys(key for run_overrides in overrides for key in run_overrides):
        values = [given.get(key, _config_value(run.config, key)) for run, given in zip(runs, overrides)]
        settings.append(VariedSetting(key, values))
    return [setting for setting in settings if any(setting.indices) and not setting.is_under(*IGNORED_KEYS)]


def sort_runs(runs: list[LoggedRun]) -> list[LoggedRun]:
    """Sort runs by the settings in which they differ."""
    columns = [setting.indices for setting in find_varied_settings(runs)]
    order = sorted(range(len(runs)), key=lambda run: [indices[run] for indices in columns])
    return [runs[run] for run in order]


def compares_speed(settings: list[VariedSetting]) -> bool:
    """Return whether the runs differ in settings that affect speed, and otherwise at most in their seeds."""
    compared = [setting for setting in settings if not setting.is_seed]
    return bool(compared) and all(setting.is_under(*SPEED_KEYS) for setting in compared)


def group_runs(settings: list[VariedSetting], apart_from: VariedSetting) -> list[int]:
    """Return a group id for each run. Runs share one if they differ in no setting but `apart_from`."""
    columns = [setting.indices for setting in settings if setting is not apart_from]
    keys = [tuple(indices[run] for indices in columns) for run in range(len(apart_from.values))]
    return list(map(sorted(set(keys)).index, keys))


def _parse_override(override: str) -> tuple[str, str]:
    key, _, value = override.partition("=")
    return key.lstrip("+~"), value


def _config_value(config: Any, key: str) -> str:
    """Return a key's value in a stored config, written as it would be in an override."""
    value = get_nested(config, tuple(key.split(".")))
    if isinstance(value, dict):  # a config group, whose `name` is the chosen option
        value = value.get("name")
    if value is None:
        return "(not set)"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _parse_number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


@dataclass(frozen=True)
class TableColumn:
    """One column of the results table, which is the same in the terminal and on the page."""

    heading: str
    values: list[float | None]  # one for each run
    format_spec: str
    key: str = ""  # the metric that the column summarizes
    lower_is_better: bool = True

    @property
    def cells(self) -> list[str]:
        return ["-" if value is None else format(value, self.format_spec) for value in self.values]


def table_columns(runs: list[LoggedRun]) -> list[TableColumn]:
    """Return the results table's columns, without those that no run has a value for.

    Speed and memory come first if the runs differ only in speed settings. Otherwise losses and rewards do.
    """
    learning = headline_columns(runs)
    if [column.key for column in learning] != ["eval/loss"]:
        learning = [column for column in learning if column.key != "eval/loss"]
        learning += _drop_empty(_column(runs, "eval loss", "eval/loss", lambda values: values[-1], ".4f"))
    steps = _drop_empty(_column(runs, "steps", "step", max, ",.0f"))
    if compares_speed(find_varied_settings(runs)):
        return steps + cost_columns(runs) + learning
    return learning + steps + cost_columns(runs)


def headline_columns(runs: list[LoggedRun]) -> list[TableColumn]:
    """Return a column for each run's main metric, such as `eval/reward`. Usually all runs share one.

    Training metrics are left out, unless no run has a held-out metric.
    """
    keys = list(dict.fromkeys(run.headline.key for run in runs if run.headline))
    held_out_keys = [key for key in keys if key not in TRAINING_METRICS]
    return [
        TableColumn(
            "train reward" if key == "reward/mean" else key.replace("/", " "),
            [run.headline.value if run.headline and run.headline.key == key else None for run in runs],
            ".4f",
            key,
            lower_is_better(key),
        )
        for key in held_out_keys or keys
    ]


def cost_columns(runs: list[LoggedRun]) -> list[TableColumn]:
    """Return the non-empty columns for padding, compute, speed and memory."""
    positions = _column(runs, "positions", "padding/computed_tokens", sum, ",.0f")
    pads = _totals(runs, "padding/pad_tokens")
    pad_ratios = [
        pad / total if total and pad is not None else None for pad, total in zip(pads, positions.values)
    ]
    return _drop_empty(
        TableColumn("padding", pad_ratios, ".1%"),
        positions,
        TableColumn("work ratio", list(map(_work_per_distinct_token, runs)), ".2f"),
        _column(runs, "s/step", "time/step", statistics.median, ".3f"),  # a mean would include the warm-up
        TableColumn("tokens/s", list(map(_tokens_per_second, runs)), ",.0f", "perf/tokens_per_s", False),
        _column(runs, "peak GiB", "perf/peak_memory_gib", max, ".2f"),
    )


def positions_per_token(runs: list[LoggedRun]) -> TableColumn:
    """Return a column of the tokens that each run computed, padding included, per real token.

    Totals would not be comparable, because different samplers train on different examples.
    """
    totals = zip(_totals(runs, "padding/computed_tokens"), _totals(runs, "padding/real_tokens"))
    ratios = [computed / real if computed and real else None for computed, real in totals]
    return TableColumn("positions per token", ratios, ".3f", "padding/computed_tokens")


def _tokens_per_second(run: LoggedRun) -> float | None:
    """Return the run's non-padding tokens per second, without the first step unless it is the only one."""
    seconds, rates = run.series("time/step"), run.series("perf/tokens_per_s")
    tokens = {step: rates[step] * seconds[step] for step in rates.keys() & seconds.keys()}
    tokens |= run.series("padding/real_tokens")
    steps = [step for step in seconds if step in tokens]
    steps = steps[1:] or steps
    total_seconds = sum(seconds[step] for step in steps)
    return sum(tokens[step] for step in steps) / total_seconds if total_seconds else None


def _work_per_distinct_token(run: LoggedRun) -> float | None:
    """Return the run's compute, relative to computing no padding and each shared prefix only once.

    Steps that did not log `padding/distinct_tokens`, because an earlier release ran them, are left out.
    """
    computed, repeated, distinct = (
        run.series(f"padding/{name}_tokens") for name in ("computed", "repeated", "distinct")
    )
    if not distinct:
        return None
    totals = (sum(series.get(step, 0) for step in distinct) for series in (computed, repeated, distinct))
    return work_per_distinct_token(*totals)


def _column(
    runs: list[LoggedRun], heading: str, key: str, reduce: Callable[[list[float]], float], format_spec: str
) -> TableColumn:
    series = [list(run.logged.get(key, {}).values()) for run in runs]
    return TableColumn(heading, [reduce(values) if values else None for values in series], format_spec, key)


def _totals(runs: list[LoggedRun], key: str) -> list[float | None]:
    return [sum(run.logged[key].values()) if key in run.logged else None for run in runs]


def _drop_empty(*columns: TableColumn) -> list[TableColumn]:
    return [column for column in columns if any(value is not None for value in column.values)]


@dataclass(frozen=True)
class Ranking:
    """Which runs did best, and by which metric. Runs are given by their index."""

    column: TableColumn
    title: str  # of the metric
    badge: str  # what a winning run is called, such as "fastest"
    values: dict[int, float]  # the metric of each run that is ranked
    best: list[int]  # several if they tie, and none if all runs tie
    caveats: list[str]


def rank_runs(runs: list[LoggedRun], settings: list[VariedSetting]) -> Ranking | None:
    """Rank runs by speed if only speed settings differ, and otherwise by their main metric.

    Returns None for a single run, and for runs with different main metrics or different held-out data.
    """
    costs = {column.key: column for column in cost_columns(runs)}
    headlines = headline_columns(runs)
    caveats: list[str] = []
    if headlines and not compares_speed(settings):
        if len(headlines) > 1 or why_not_ranked(runs, settings):
            return None
        column = headlines[0]
        title, badge = metric_title(column.key), "best"
        caveats += _comparability_caveats(column.key, settings, runs)
    elif "perf/tokens_per_s" in costs:  # seconds per step would favour a sampler that draws shorter rows
        column = costs["perf/tokens_per_s"]
        title, badge = metric_title(column.key), "fastest"
    elif "padding/computed_tokens" in costs:  # dry runs
        column = positions_per_token(runs)
        title, badge = "Positions computed per real token", "least work"
    else:
        return None

    finite = {
        run: value for run, value in enumerate(column.values) if value is not None and math.isfinite(value)
    }
    if len(runs) == 1 or not finite:
        return None
    ranked = {run: value for run, value in finite.items() if not runs[run].status}
    if not ranked:
        ranked = finite
        caveats.append("None of the ranked runs has finished.")
    best_value = min(ranked.values()) if column.lower_is_better else max(ranked.values())
    best = [run for run, value in ranked.items() if math.isclose(value, best_value, rel_tol=1e-6)]
    if column.key == "eval/accuracy":
        winners = _break_tie_by_loss(runs, best, settings)
        if len(winners) < len(best):
            best = winners
            caveats.append("Among runs of equal accuracy, the lowest held-out loss wins.")
    if len(ranked) < len(finite):
        caveats.append("Runs that did not finish are not ranked.")
    return Ranking(column, title, badge, ranked, [] if len(best) == len(runs) else best, caveats)


def why_not_ranked(runs: list[LoggedRun], settings: list[VariedSetting]) -> str | None:
    """Return an explanation if the runs cannot be ranked because their held-out rows differ."""
    digests = set(map(_eval_rows_digest, runs)) - {None}
    if len(digests) <= 1 or compares_speed(settings):
        return None
    return (
        "The runs were evaluated on different held-out rows, so they are not ranked. Give them the same "
        "data.eval_path, eval.max_examples and data.max_length."
    )


def summarize_ranking(ranking: Ranking, runs: list[LoggedRun]) -> str:
    """Return the report's opening sentences, which name the winning run and its result."""
    column = ranking.column
    if not ranking.best:
        return f"No difference. {ranking.title}: {column.cells[0]} in every run."
    first, *tied = ranking.best
    ties = f", tied with {len(tied)} more" if tied else ""
    series = runs[first].series(column.key)
    has_baseline = 0 in series and len(series) > 1 and not runs[first].comparable_from
    baseline = f", from {series[0]:{column.format_spec}} before training" if has_baseline else ""
    winner = f"{ranking.badge.capitalize()}: {runs[first].label}{ties}."
    return f"{winner} {ranking.title}: {column.cells[first]}{baseline}."


def _eval_rows_digest(run: LoggedRun) -> str | None:
    """Return a hash of the held-out data that the run's main metric was measured on, if it is recorded."""
    if not run.headline or run.headline.key in TRAINING_METRICS:
        return None
    eval_set = run.headline.key.removeprefix("eval/").rpartition("/")[0]
    return run.held_out_rows.get(eval_set) or run.held_out_rows.get("")


def _break_tie_by_loss(runs: list[LoggedRun], tied: list[int], settings: list[VariedSetting]) -> list[int]:
    """Return the tied runs with the lowest final held-out loss, or all if their losses are not comparable.

    Accuracies often tie, on a small evaluation set or at 100%.
    """
    if any(setting.is_under(*REDEFINING_KEYS["loss"]) for setting in settings):
        return tied
    losses = {run: next(reversed(runs[run].series("eval/loss").values()), math.inf) for run in tied}
    return [run for run in tied if math.isclose(losses[run], min(losses.values()), rel_tol=1e-4)]


def _comparability_caveats(metric: str, settings: list[VariedSetting], runs: list[LoggedRun]) -> list[str]:
    """Return warnings about reasons why the metric may not mean the same in every run."""
    caveats = []
    if metric in TRAINING_METRICS:
        caveats.append("No run has a held-out metric, so this is the mean over the last tenth of training.")
    redefining = [key for word, keys in REDEFINING_KEYS.items() if word in metric for key in keys]
    same_rows = all(map(_eval_rows_digest, runs))  # unknown for runs of releases that recorded no digest
    keys = [
        setting.key
        for setting in settings
        if setting.is_under(*redefining) or _may_change_eval_data(setting.key, same_rows)
    ]
    if keys:
        caveats.append(f"The runs differ in {', '.join(keys)}, which can change what this metric measures.")
    return caveats


def _may_change_eval_data(key: str, same_rows: bool) -> bool:
    if key.startswith(("data.sources.", "eval.sets.")):
        return not key.endswith(".weight")  # a data source's weight changes only what is trained on
    return key in EVAL_DATA_KEYS and not same_rows

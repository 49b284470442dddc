"""From the `data` group to training and held-out examples."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path

from padless.batch import Kind
from padless.config import DataConfig, validate
from padless.config.data import BUILT_IN_TASKS
from padless.data.arrow import hub_source
from padless.data.cache import cached
from padless.data.chat import Chat
from padless.data.columns import LABELLED_FALSE
from padless.data.empty_rows import HELD_OUT_ROWS, empty_rows
from padless.data.files import file_source
from padless.data.held_out import overlap
from padless.data.logged_episodes import NO_WHOLE_REPLY
from padless.data.paths import has_splits
from padless.data.rows import Source
from padless.data.store import Examples
from padless.data.tasks import task_sources
from padless.data.tokenise import Tokenising
from padless.errors import UserError


@dataclass(frozen=True)
class Data:
    train: Examples  # empty if only held-out data was named
    eval: Examples | None
    notes: list[str]  # for the run's summary
    fingerprint: str  # of the training examples, wherever they came from


def load_data(
    data: DataConfig, chat: Chat, kind: Kind, seed: int, max_length: int, scored: bool = False
) -> Data:
    """Rows with a sequence of more than `max_length` tokens are dropped and counted, never cut.

    For a model that gives a dialogue one score, a sequence is `scored`: the whole dialogue is its prompt, and
    its response is one pad. `data.eval_fraction` is left to `load_mix`, which splits all sources together.
    """
    validate(data, "data.")
    if data.source == "env":
        empty, empty_held_out = (empty_rows(count, data, chat, kind) for count in (data.size, HELD_OUT_ROWS))
        return Data(empty, empty_held_out, [], empty.fingerprint)
    notes: list[str] = []

    def load(source: Source) -> Examples:
        examples = _examples(source, data, chat, kind, max_length, scored)
        if data.source not in BUILT_IN_TASKS:
            notes.extend(_found(source, examples))
        notes.extend(_dropped(source, examples))
        if not len(examples):
            raise UserError(_none_left(source, examples))
        _check_dropped(source, examples, data.max_dropped)
        return examples

    is_task = data.source in BUILT_IN_TASKS
    train_source, eval_source = (
        task_sources(data.source, kind, data.size, seed) if is_task else sources_of(data)
    )
    train = load(train_source) if train_source else Examples()
    held_out = load(eval_source) if eval_source else None
    if held_out and len(train) and not is_task and (both := overlap([train], held_out)):
        notes.append(f"{both:,} of {len(held_out):,} held-out rows are also in the training data")
    if chat.is_plain:
        notes.append("no chat template: turns are joined as plain text, and a reply ends with the EOS")
    return Data(train, held_out, notes, train.fingerprint)


def sources_of(data: DataConfig) -> tuple[Source | None, Source | None]:
    """The training and the held-out rows of files, or of a data set on the Hub."""
    train = held_out = None
    if data.source == "hub":
        train = hub_source(data, data.split) if data.split else None
        held_out = hub_source(data, data.eval_split) if data.eval_split and not data.eval_path else None
    elif data.path:
        train = file_source(data.path, data, data.split)
    if data.eval_path:
        held_out = file_source(data.eval_path, data, data.eval_split)
    elif data.path and data.eval_split:
        if not has_splits(data.path):
            raise UserError(f"{data.path} has no splits for data.eval_split. Use data.eval_path.")
        held_out = file_source(data.path, data, data.eval_split)
    return train, held_out


def _examples(
    source: Source, data: DataConfig, chat: Chat, kind: Kind, max_length: int, scored: bool
) -> Examples:
    def build(folder: Path) -> None:
        Tokenising(data, chat, kind, max_length, scored).run(source, folder)

    reading: list[object] = [asdict(data.columns), data.ignore_columns, data.strict_columns]
    reading += [data.compat_version]
    reading += [data.encoding, data.quoting, data.system_prompt, data.prompt_template]
    scoring = [scored, chat.pad_id]
    return Examples(cached([source.digest, chat.digest, reading, kind, max_length, scoring], build))


def _found(source: Source, examples: Examples) -> list[str]:
    facts = examples.facts
    taken = ", ".join(name if part == name else f"{part}={name}" for part, name in facts["columns"].items())
    lines = [f"{facts['rows']:,} rows; columns {taken}"]
    return [f"{source.name}: {line}" for line in (*lines, *facts["notes"])]


def _dropped(source: Source, examples: Examples) -> list[str]:
    return [
        f"{source.name}: dropped {count:,} of {examples.facts['rows']:,} rows {why} "
        f"(first at {source.unit} {first})"
        for why, count, first in examples.facts["dropped"]
    ]


def _check_dropped(source: Source, examples: Examples, allowed: float) -> None:
    lost = sum(
        count for why, count, _ in examples.facts["dropped"] if why not in (LABELLED_FALSE, NO_WHOLE_REPLY)
    )
    share = lost / (lost + len(examples))
    if share <= allowed:
        return
    remedy = "Mend them"
    if len(examples.dropped_lengths):
        remedy = (
            f"The longest has {examples.dropped_lengths.max():,} tokens. Raise data.max_length (the model's "
            "context and any rollout.max_new_tokens also limit a row)"
        )
    verdict = f"That is {share:.0%} of the rows. {remedy}, or allow it with data.max_dropped="
    raise UserError("\n".join([*_dropped(source, examples), f"{verdict}{math.ceil(share * 100) / 100:g}."]))


def _none_left(source: Source, examples: Examples) -> str:
    lines = [*_dropped(source, examples), "No row is left."]
    if len(examples.dropped_lengths):
        lines[-1] += (
            f" The shortest has {examples.dropped_lengths.min():,} tokens; the limit comes from "
            "data.max_length, the model's context and any room for rollout.max_new_tokens."
        )
    return "\n".join(lines)

"""From the `data` group to training and held-out examples."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path

from padless.batch import Kind
from padless.chat.dialogue import one_turn
from padless.chat.tokenizer import ChatTokenizer
from padless.config import DataConfig, validate
from padless.config.data import BUILT_IN_TASKS
from padless.data.arrow import open_hub_dataset
from padless.data.builtin_tasks import open_task
from padless.data.cache import get_or_build
from padless.data.columns import LABELLED_FALSE
from padless.data.examples import Examples, ExampleWriter
from padless.data.files import has_splits, open_files
from padless.data.held_out import count_overlap
from padless.data.logged_episodes import NO_COMPLETE_REPLY
from padless.data.rows import RowSource
from padless.data.tokenise import ExampleBuilder
from padless.errors import UserError


@dataclass(frozen=True)
class LoadedData:
    train: Examples  # empty if only held-out data was named
    eval: Examples | None
    notes: list[str]  # for the run's summary
    fingerprint: str  # of the training examples, wherever they came from


def load_data(
    data: DataConfig, chat: ChatTokenizer, kind: Kind, seed: int, max_length: int, scored: bool = False
) -> LoadedData:
    """Rows with a sequence of more than `max_length` tokens are dropped and counted, never cut.

    For a model that gives a dialogue one score, a sequence is `scored`: the whole dialogue is its prompt, and
    its response is one pad. `data.eval_fraction` is left to `load_mix`, which splits all sources together.
    """
    validate(data, "data.")
    if data.source == "env":
        empty, empty_held_out = (
            _build_empty_examples(count, data, chat, kind) for count in (data.size, _EMPTY_HELD_OUT_ROWS)
        )
        return LoadedData(empty, empty_held_out, [], empty.fingerprint)
    notes: list[str] = []

    def load(source: RowSource) -> Examples:
        examples = _load_examples(source, data, chat, kind, max_length, scored)
        if data.source not in BUILT_IN_TASKS:
            notes.extend(_describe_source(source, examples))
        notes.extend(_describe_dropped(source, examples))
        if not len(examples):
            raise UserError(_explain_no_rows(source, examples))
        _check_dropped(source, examples, data.max_dropped)
        return examples

    is_task = data.source in BUILT_IN_TASKS
    train_source, eval_source = (
        open_task(data.source, kind, data.size, seed) if is_task else open_sources(data)
    )
    train = load(train_source) if train_source else Examples()
    held_out = load(eval_source) if eval_source else None
    if held_out and len(train) and not is_task and (both := count_overlap([train], held_out)):
        notes.append(f"{both:,} of {len(held_out):,} held-out rows are also in the training data")
    if chat.is_plain:
        notes.append("no chat template: turns are joined as plain text, and a reply ends with the EOS")
    return LoadedData(train, held_out, notes, train.fingerprint)


def open_sources(data: DataConfig) -> tuple[RowSource | None, RowSource | None]:
    """The training and the held-out rows of files, or of a data set on the Hub."""
    train = held_out = None
    if data.source == "hub":
        train = open_hub_dataset(data, data.split) if data.split else None
        held_out = open_hub_dataset(data, data.eval_split) if data.eval_split and not data.eval_path else None
    elif data.path:
        train = open_files(data.path, data, data.split)
    if data.eval_path:
        held_out = open_files(data.eval_path, data, data.eval_split)
    elif data.path and data.eval_split:
        if not has_splits(data.path):
            raise UserError(f"{data.path} has no splits for data.eval_split. Use data.eval_path.")
        held_out = open_files(data.path, data, data.eval_split)
    return train, held_out


def _load_examples(
    source: RowSource, data: DataConfig, chat: ChatTokenizer, kind: Kind, max_length: int, scored: bool
) -> Examples:
    def build(folder: Path) -> None:
        ExampleBuilder(data, chat, kind, max_length, scored).run(source, folder)

    reading: list[object] = [asdict(data.columns), data.ignore_columns, data.strict_columns]
    reading += [data.compat_version]
    reading += [data.encoding, data.quoting, data.system_prompt, data.prompt_template]
    scoring = [scored, chat.pad_id]
    return Examples(get_or_build([source.digest, chat.digest, reading, kind, max_length, scoring], build))


def _describe_source(source: RowSource, examples: Examples) -> list[str]:
    facts = examples.metadata
    taken = ", ".join(name if part == name else f"{part}={name}" for part, name in facts["columns"].items())
    lines = [f"{facts['rows']:,} rows; columns {taken}"]
    return [f"{source.name}: {line}" for line in (*lines, *facts["notes"])]


def _describe_dropped(source: RowSource, examples: Examples) -> list[str]:
    return [
        f"{source.name}: dropped {count:,} of {examples.metadata['rows']:,} rows {why} "
        f"(first at {source.unit} {first})"
        for why, count, first in examples.metadata["dropped"]
    ]


def _check_dropped(source: RowSource, examples: Examples, allowed: float) -> None:
    lost = sum(
        count
        for why, count, _ in examples.metadata["dropped"]
        if why not in (LABELLED_FALSE, NO_COMPLETE_REPLY)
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
    raise UserError(
        "\n".join([*_describe_dropped(source, examples), f"{verdict}{math.ceil(share * 100) / 100:g}."])
    )


def _explain_no_rows(source: RowSource, examples: Examples) -> str:
    lines = [*_describe_dropped(source, examples), "No row is left."]
    if len(examples.dropped_lengths):
        lines[-1] += (
            f" The shortest has {examples.dropped_lengths.min():,} tokens; the limit comes from "
            "data.max_length, the model's context and any room for rollout.max_new_tokens."
        )
    return "\n".join(lines)


# MERGED: `data=env`: rows with nothing in them, for an environment that makes its own tasks.

_EMPTY_HELD_OUT_ROWS = 32


def _build_empty_examples(count: int, data: DataConfig, chat: ChatTokenizer, kind: Kind) -> Examples:
    if kind != "prompts":
        raise UserError(
            "data=env has no replies to learn from. Use it with GRPO or PPO, or choose other data."
        )
    prompt = one_turn("system", data.system_prompt) if data.system_prompt else []
    prompt += one_turn("user", "")

    def build(folder: Path) -> None:
        # A sequence needs a token, and with no chat template there may be none.
        ids = chat.encode([chat.render(chat.escaper.swap(prompt), None, True)])[0] or [chat.pad_id]
        writer = ExampleWriter(folder)
        for _ in range(count):
            writer.add([[ids]], len(ids), ("", {}), {"prompt": prompt})
        writer.finish(rows=count, notes=[], columns={}, row_columns=[], dropped=[])

    return Examples(get_or_build(["env", count, chat.digest, prompt], build))

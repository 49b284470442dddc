"""Load one data source's training and held-out examples, as the `data` config describes it."""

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
from padless.data.cache import ReportFn, get_or_build
from padless.data.columns import LABELLED_FALSE
from padless.data.examples import Examples, ExampleWriter
from padless.data.files import has_splits, open_files
from padless.data.held_out import count_overlap
from padless.data.logged_episodes import NO_COMPLETE_REPLY
from padless.data.preference_pairs import NO_SHARED_PROMPT
from padless.data.rows import RowSource
from padless.data.tokenise import ExampleBuilder
from padless.errors import UserError

_EMPTY_HELD_OUT_ROWS = 32  # for `data=env`


@dataclass(frozen=True)
class LoadedData:
    """The tokenised examples of one data source."""

    train: Examples  # empty if the config names only held-out data
    eval: Examples | None
    notes: list[str]  # for the run's summary
    fingerprint: str  # of the training examples, independent of the file's name and format


def load_data(
    data: DataConfig, chat: ChatTokenizer, kind: Kind, seed: int, max_length: int, scored: bool = False
) -> LoadedData:
    """Tokenise a source, or take it from the cache. Rows over `max_length` are dropped, never truncated.

    `scored` is for a reward model: a sequence's prompt is the whole dialogue, and its response is one pad
    token. `data.eval_fraction` is applied by `load_mix`, which splits all sources together.
    """
    validate(data, "data.")
    if data.source == "env":
        empty = _build_empty_examples(data.size, data, chat, kind)
        return LoadedData(
            empty, _build_empty_examples(_EMPTY_HELD_OUT_ROWS, data, chat, kind), [], empty.fingerprint
        )
    is_task = data.source in BUILT_IN_TASKS
    notes: list[str] = []

    def load(source: RowSource) -> Examples:
        examples = _load_examples(source, data, chat, kind, max_length, scored)
        if not is_task:
            notes.extend(_describe_source(source, examples))
        notes.extend(_describe_dropped(source, examples, data))
        if not len(examples):
            raise UserError(_explain_no_rows(source, examples, data))
        _check_dropped(source, examples, data)
        return examples

    train_source, eval_source = (
        open_task(data.source, kind, data.size, seed) if is_task else open_sources(data)
    )
    train = load(train_source) if train_source else Examples()
    held_out = load(eval_source) if eval_source else None
    if held_out and len(train) and not is_task and (overlap := count_overlap([train], held_out)):
        notes.append(f"{overlap:,} of {len(held_out):,} held-out rows are also in the training data")
    if chat.is_plain:
        notes.append("no chat template: turns are joined as plain text, and a reply ends with the EOS")
    return LoadedData(train, held_out, notes, train.fingerprint)


def open_sources(data: DataConfig) -> tuple[RowSource | None, RowSource | None]:
    """Open the training and the held-out rows of local files or of a dataset on the Hub."""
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
            raise UserError(
                f"{data.path} has no splits for {data.key('eval_split')}. Use {data.key('eval_path')}."
            )
        held_out = open_files(data.path, data, data.eval_split)
    return train, held_out


def _load_examples(
    source: RowSource, data: DataConfig, chat: ChatTokenizer, kind: Kind, max_length: int, scored: bool
) -> Examples:
    def build(folder: Path, report: ReportFn) -> None:
        ExampleBuilder(data, chat, kind, max_length, scored).run(source, folder, report)

    # Everything that can change the stored examples.
    settings = [source.digest, chat.digest, chat.pad_id, kind, max_length, scored, data.compat_version]
    settings += [asdict(data.columns), data.ignore_columns, data.strict_columns, data.encoding, data.quoting]
    settings += [data.system_prompt, data.prompt_template]
    return Examples(get_or_build(settings, source.name, build))


def _build_empty_examples(count: int, data: DataConfig, chat: ChatTokenizer, kind: Kind) -> Examples:
    """Build examples with empty prompts for `data=env`, where the environment's `reset` makes each task."""
    if kind != "prompts":
        raise UserError(
            f"{data.option('env')} has no replies to learn from. Use it with GRPO or PPO, or choose other "
            "data."
        )
    prompt = one_turn("system", data.system_prompt) if data.system_prompt else []
    prompt += one_turn("user", "")

    def build(folder: Path, report: ReportFn) -> None:
        # A sequence needs a token, and with no chat template there may be none.
        ids = chat.encode([chat.render(chat.escaper.swap(prompt), generate=True)])[0] or [chat.pad_id]
        writer = ExampleWriter(folder)
        for _ in range(count):
            writer.add([[ids]], len(ids), ("", {}), {"prompt": prompt})
        writer.finish(rows=count, notes=[], columns={}, row_columns=[], dropped=[])

    return Examples(get_or_build(["env", count, chat.digest, prompt], "empty prompts", build))


def _describe_source(source: RowSource, examples: Examples) -> list[str]:
    metadata = examples.metadata
    columns = [key if column == key else f"{column}={key}" for column, key in metadata["columns"].items()]
    lines = [f"{metadata['rows']:,} rows; columns {', '.join(columns)}", *metadata["notes"]]
    return [f"{source.name}: {line}" for line in lines]


def _describe_dropped(source: RowSource, examples: Examples, data: DataConfig) -> list[str]:
    hints = {NO_SHARED_PROMPT: f" (is {data.key('columns.prompt')} needed?)"}
    return [
        f"{source.name}: dropped {count:,} of {examples.metadata['rows']:,} rows {reason}"
        f"{hints.get(reason, '')} (first at {source.unit} {first})"
        for reason, count, first in examples.metadata["dropped"]
    ]


def _check_dropped(source: RowSource, examples: Examples, data: DataConfig) -> None:
    """Raise if more than `data.max_dropped` of the rows were dropped, not counting intended filtering."""
    intended = (LABELLED_FALSE, NO_COMPLETE_REPLY)
    num_lost = sum(count for reason, count, _ in examples.metadata["dropped"] if reason not in intended)
    share = num_lost / (num_lost + len(examples))
    if share <= data.max_dropped:
        return
    remedy = "Fix them"
    if len(examples.dropped_lengths):
        remedy = (
            f"The longest has {examples.dropped_lengths.max():,} tokens. Raise data.max_length (the model's "
            "context and any rollout.max_new_tokens also limit a row)"
        )
    override = f"{data.key('max_dropped')}={math.ceil(share * 100) / 100:g}"
    verdict = f"That is {share:.0%} of the rows. {remedy}, or allow it with {override}."
    raise UserError("\n".join([*_describe_dropped(source, examples, data), verdict]))


def _explain_no_rows(source: RowSource, examples: Examples, data: DataConfig) -> str:
    lines = [*_describe_dropped(source, examples, data), "No row is left."]
    if len(examples.dropped_lengths):
        lines[-1] += (
            f" The shortest has {examples.dropped_lengths.min():,} tokens; the limit comes from "
            "data.max_length, the model's context and any room for rollout.max_new_tokens."
        )
    return "\n".join(lines)

"""Load a run's training and evaluation datasets: tokenise each, hold rows out, and combine them."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from padless.batch import Kind
from padless.chat.fields import normalise_name
from padless.chat.messages import IMAGE_NAMES, one_turn
from padless.chat.tokenizer import ChatTokenizer
from padless.config import DataConfig, validate
from padless.config.data import BUILT_IN_TASKS, as_list, reads_key
from padless.config.sources import DataSource, errors_in_source
from padless.data.arrow import open_hub_dataset
from padless.data.builtin_tasks import open_task
from padless.data.columns import find_template_columns, get_configured_names, get_nested_field
from padless.data.examples import ConcatExamples, Examples, ExampleWriter, ReportFn, get_or_build
from padless.data.files import has_splits, open_files
from padless.data.held_out import (
    HeldOutSplit,
    SplitRequest,
    count_overlap,
    hold_out,
    hold_out_by_tokens,
    require_training_rows,
)
from padless.data.preference_pairs import NO_SHARED_PROMPT
from padless.data.rows import RowError, RowSource
from padless.data.tokenise import ExampleBuilder, describe_image_settings, share_lost
from padless.errors import UserError
from padless.paths import digest_files

_EMPTY_HELD_OUT_ROWS = 32  # for `data=env`
MIN_EXAMPLES = 1024  # are read of any dataset, to judge its share of dropped rows and its lengths
SMALL_BYTES = 2**20  # files that are no larger in all are read to their end, even by a short run
SLOW_BYTES = 2**25  # more takes long enough to tokenise that the progress bar names the way around it

# The numbers of a large dataset's training and held-out examples after which to stop reading.
Limits = tuple[int | None, int | None]


@dataclass(frozen=True)
class LoadedData:
    """One dataset's tokenised training and evaluation examples."""

    train: Examples  # empty if the config names only held-out data
    eval: Examples | None
    notes: list[str]  # for the run's summary


def load_data(
    data: DataConfig,
    chat: ChatTokenizer,
    kind: Kind,
    seed: int,
    max_length: int,
    scored: bool = False,
    limits: Limits = (None, None),
) -> LoadedData:
    """Tokenise a dataset, or load it from the cache. Rows over `max_length` are never truncated.

    `scored` is for training a reward model: the whole dialogue is then stored as the prompt, with one pad
    token as the response. `data.eval_fraction` is applied later, by `load_mix`.
    """
    validate(data, "data.")
    if data.image_kwargs:
        _ = chat.images.processor  # loading it checks them, even if no image comes before the first step
    if data.source == "env":
        train = _build_empty_examples(data.size, data, chat, kind)
        return LoadedData(train, _build_empty_examples(_EMPTY_HELD_OUT_ROWS, data, chat, kind), [])
    is_task = data.source in BUILT_IN_TASKS
    notes: list[str] = []

    def load(source: RowSource, limit: int | None) -> Examples:
        try:
            examples = _load_examples(
                source, data, chat, kind, max_length, scored, None if is_task else limit
            )
        except UserError as error:
            error.args = ("\n".join([str(error), *(f"{source.name}: {note}" for note in source.notes)]),)
            raise
        if not is_task:
            notes.extend(_describe_source(source, examples))
        notes.extend(_describe_dropped(source, examples, data))
        if not len(examples):
            raise UserError(_explain_no_rows(source, examples, data))
        _check_dropped(source, examples, data)
        return examples

    train_rows, eval_rows = open_task(data.source, kind, data.size, seed) if is_task else _open_sources(data)
    train = load(train_rows, limits[0]) if train_rows else Examples()
    held_out = load(eval_rows, limits[1]) if eval_rows else None
    if held_out and len(train) and not is_task and (overlap := count_overlap([train], held_out)):
        notes.append(f"{overlap:,} of {len(held_out):,} held-out rows are also in the training data")
    if chat.is_plain:
        notes.append("no chat template: turns are joined as plain text, and a reply ends with the EOS")
    return LoadedData(train, held_out, notes)


def _open_sources(data: DataConfig) -> tuple[RowSource | None, RowSource | None]:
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
        if not has_splits(data.path, data):
            remedy = f"Use {data.key('eval_path')}."
            raise UserError(
                f"{data.path} has no splits for {data.key('eval_split')} to choose from. {remedy}"
            )
        held_out = open_files(data.path, data, data.eval_split)
    return train, held_out


def _load_examples(
    source: RowSource,
    data: DataConfig,
    chat: ChatTokenizer,
    kind: Kind,
    max_length: int,
    scored: bool,
    limit: int | None,
) -> Examples:
    def build(folder: Path, report: ReportFn) -> None:
        with chat.images.store.writing(folder) as table:
            ExampleBuilder(data, chat, kind, max_length, table, scored, limit).run(source, folder, report)

    try:
        stats = [(path.absolute(), path.stat()) for path in source.files]
        size = sum(stat.st_size for _, stat in stats)
        if stats and size <= SMALL_BYTES:
            limit = None
        # Hashing would read the files to their end. Any write changes a file's ctime.
        stamps = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
        content = [stamps, limit, data.max_dropped] if limit else digest_files(source.files)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error

    # The cache key: every setting that can change the tokenised examples.
    settings = [source.digest, chat.digest, chat.pad_id, kind, max_length, scored, data.compat_version]
    settings += [asdict(data.columns), data.ignore_columns, data.strict_columns, data.encoding, data.quoting]
    settings += [data.system_prompt, data.prompt_template, data.overlong, data.image_kwargs, content]
    name = source.name
    if not limit and (size > SLOW_BYTES or (data.streaming and not stats)):
        name = f"all of {name} (with train.max_steps, {data.key('streaming')}=true reads only the start)"
    examples = Examples(folder := get_or_build(settings, name, build))
    # Only a dataset with images depends on the processor, which a run on text should not have to load.
    built_with = examples.metadata["image_settings"]
    if built_with and (wanted := describe_image_settings(source, data, chat)) != built_with:
        examples = Examples(folder := get_or_build([settings, wanted], name, build))
    if examples.has_images:
        chat.images.require_support()  # a run that reads on may have started without images
    if examples.image_table:
        chat.images.store.attach(folder, examples.image_table)
    return examples


def _build_empty_examples(count: int, data: DataConfig, chat: ChatTokenizer, kind: Kind) -> Examples:
    """Build `count` examples with empty prompts for `data=env`, where `reset` supplies each prompt."""
    if kind != "prompts":
        remedy = "Use it with GRPO or PPO, or choose other data."
        raise UserError(f"{data.option('env')} has only prompts, and no replies to learn from. {remedy}")
    prompt = one_turn("system", data.system_prompt) if data.system_prompt else []
    prompt += one_turn("user", "")

    def build(folder: Path, report: ReportFn) -> None:
        # A sequence needs at least one token. Without a chat template the prompt may be empty, so use a pad.
        ids = chat.encode([chat.render(chat.escaper.swap(prompt), generate=True)])[0] or [chat.pad_id]
        writer = ExampleWriter(folder)
        for _ in range(count):
            writer.add([[ids]], len(ids), ("", {}), {"prompt": prompt})
        writer.finish(rows=count, notes=[], columns={}, row_columns=[], dropped=[])

    return Examples(get_or_build(["env", count, chat.digest, prompt], "empty prompts", build))


def _describe_source(source: RowSource, examples: Examples) -> list[str]:
    metadata = examples.metadata
    columns = [key if column == key else f"{column}={key}" for column, key in metadata["columns"].items()]
    size = f"{metadata['rows']:,} rows; columns {', '.join(columns)}"
    if metadata["is_corpus"]:
        size = f"{metadata['rows']:,} document(s) of raw text, {examples.lengths.sum():,} tokens"
    if metadata["num_images"]:
        size += f"; {metadata['num_images']:,} distinct images"
    lines = [size, *source.notes, *metadata["notes"]]
    if examples.is_partial:
        lines.append(f"only the start is read, for the first {len(examples):,} examples")
    return [f"{source.name}: {line}" for line in lines]


def _describe_dropped(source: RowSource, examples: Examples, data: DataConfig) -> list[str]:
    hints = {NO_SHARED_PROMPT: f" (is {data.key('columns.prompt')} needed?)"}
    lines = [
        f"{source.name}: dropped {count:,} of {examples.metadata['rows']:,} rows {reason}"
        f"{hints.get(reason, '')} (first at {source.unit} {first})"
        for reason, count, first in examples.metadata["dropped"]
    ]
    is_trained_text = "text" in examples.metadata["columns"] and examples.metadata["kind"] == "replies"
    if is_trained_text and (lost := examples.dropped_lengths.sum()):
        lines.append(
            f"{source.name}: the overlong rows hold {lost / (lost + examples.lengths.sum()):.0%} of the "
            f"tokens. To train on them, set {data.key('overlong')}=split"
        )
    return lines


def _check_dropped(source: RowSource, examples: Examples, data: DataConfig) -> None:
    """Raise if the fraction of rows that were dropped exceeds `data.max_dropped`.

    Rows that are filtered out on purpose, for a false label or a truncated logged completion, do not count.
    """
    metadata = examples.metadata
    share = share_lost(metadata["rows"], {reason: count for reason, count, _ in metadata["dropped"]})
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


@dataclass(frozen=True)
class DataMix:
    """A run's training and evaluation examples, by dataset name. Without `data=mix`, the one name is ""."""

    sources: dict[str, Examples]  # the training examples of each source
    sets: dict[str, Examples]  # each source's held-out examples, and then the evaluation sets
    train: Examples | ConcatExamples  # all of `sources`
    eval: Examples | ConcatExamples | None  # all of `sets`
    notes: list[str]  # for the run's summary
    # A hash of the training examples, whatever the files' names and formats. For sources that are
    # streamed or read in part, a space and JSON follow: the `limits` with which `load_mix` gives it again.
    fingerprint: str
    limits: dict[str, int]  # the number of examples read, for each source that may have more

    @property
    def has_images(self) -> bool:
        """Whether any training or held-out example that has been read has an image."""
        return any(examples.has_images for examples in (*self.sources.values(), *self.sets.values()))

    @property
    def may_have_images(self) -> bool:
        """Whether there are images, or a dataset that has been read only in part has a column for them."""
        columns = (self.sources[name].metadata["columns"] for name in self.limits if name in self.sources)
        return self.has_images or any(names.keys() & IMAGE_NAMES for names in columns)


def load_mix(
    sources: dict[str, DataSource], load: Callable[..., LoadedData], limits: dict[str, int] | None = None
) -> DataMix:
    """Load every training and evaluation dataset, and hold rows out.

    `load` is `load_data` with all but its `data` and `limits` given. `limits` names the datasets of which
    only that many examples are needed.
    """
    loaded, limits = {}, limits or {}
    for name, source in sources.items():
        with errors_in_source(source):
            data = source.data
            selects_split = source.is_eval_set and data.eval_split and as_list(data.eval_path)
            if selects_split and not has_splits(data.eval_path, data):
                raise UserError(f"{data.eval_path} has no splits for {data.key('split')} to choose from.")
            eval_limit = None
            if data.streaming and source.max_examples is not None:
                eval_limit = max(source.max_examples, MIN_EXAMPLES)
            data = replace(_inherit_columns(source), eval_fraction=0.0)
            loaded[name] = load(data, limits=(limits.get(name), eval_limit))
    _require_text_to_split(sources, loaded)
    splits = _split_sources(sources, loaded)

    train_sets: dict[str, Examples] = {}
    eval_sets: dict[str, Examples] = {}
    notes: list[str] = []
    for name, source in sources.items():
        train, held_out, split_notes = splits.get(name) or HeldOutSplit(loaded[name].train, None, [])
        for note in loaded[name].notes + split_notes:
            notes.append(f"{name}: {note}" if name else note)
        if not source.is_eval_set and len(train):
            train_sets[name] = train.tag(name)
        elif not source.is_eval_set and name:
            remedy = "To evaluate only, put it under eval.sets."
            raise UserError(f"{source.key} has no rows to train on. {remedy}")
        if held_out := held_out or loaded[name].eval:
            eval_sets[name] = held_out.tag(name)
    notes += _describe_leaks(sources, train_sets, eval_sets)

    fingerprints = {name: examples.fingerprint for name, examples in train_sets.items()}
    if "" in sources:
        fingerprint = fingerprints.get("", "")
    else:
        fingerprint = hashlib.sha256(json.dumps(fingerprints).encode()).hexdigest()
    limits = {name: limit for name, limit in limits.items() if loaded[name].train.is_partial}
    if windows := {name: window for name in train_sets if (window := sources[name].data.window)}:
        fingerprint = hashlib.sha256(json.dumps([fingerprint, windows]).encode()).hexdigest()
    if extents := {name: len(loaded[name].train) + 1 for name in windows} | limits:
        fingerprint += f" {json.dumps(extents, sort_keys=True)}"
    train_all, eval_all = _concatenate(train_sets), _concatenate(eval_sets) or None
    return DataMix(train_sets, eval_sets, train_all, eval_all, notes, fingerprint, limits)


def _require_text_to_split(sources: dict[str, DataSource], loaded: dict[str, LoadedData]) -> None:
    """Raise if `overlong=split` has no effect, because no dataset that has the setting is raw text."""
    asking = [name for name, source in sources.items() if source.data.overlong == "split"]
    datasets = [
        examples for name in asking for examples in (loaded[name].train, loaded[name].eval) if examples
    ]
    if asking and not any(examples.metadata.get("splits") for examples in datasets):
        raise UserError(
            f"{sources[asking[0]].data.key('overlong')}=split is for SFT on raw text, from .txt files or a "
            "`text` column. A prompt or a conversation cannot be split."
        )


def _split_sources(sources: dict[str, DataSource], loaded: dict[str, LoadedData]) -> dict[str, HeldOutSplit]:
    """Apply `eval_fraction` to the file and Hub training datasets, all at once since they may share rows."""
    requests = {
        name: SplitRequest(
            loaded[name].train,
            source.data.eval_fraction,
            source.env.active,
            source.data.key("eval_fraction"),
            source.data.window,
        )
        for name, source in sources.items()
        if not source.is_eval_set and reads_key(source.data.source, "split")
    }
    needs_groups = any(request.window or request.splits for request in requests.values())
    if any(source.data.compat_version == 1 for source in sources.values()) and not needs_groups:
        splits = {name: hold_out_by_tokens(request) for name, request in requests.items()}
    else:
        splits = hold_out(requests)
    for name, request in requests.items():
        with errors_in_source(sources[name]):
            require_training_rows(request, splits[name])
    return splits


def _concatenate(datasets: dict[str, Examples]) -> Examples | ConcatExamples:
    return next(iter(datasets.values())) if len(datasets) == 1 else ConcatExamples(list(datasets.values()))


def _describe_leaks(
    sources: dict[str, DataSource], train_sets: dict[str, Examples], eval_sets: dict[str, Examples]
) -> Iterator[str]:
    """Yield a note for each evaluation set that has rows in common with another dataset's training rows."""
    for name, held_out in eval_sets.items():
        data = sources[name].data
        if data.eval_fraction and data.compat_version > 1:
            continue  # `hold_out` has kept these apart
        if not reads_key(data.source, "split"):
            continue  # a built-in task keeps its rows apart, and those of `data=env` are all alike
        others = [examples for other, examples in train_sets.items() if other != name]
        if others and (overlap := count_overlap(others, held_out)):
            yield f"{name}: {overlap:,} of {len(held_out):,} held-out rows are also in the training data"


def _inherit_columns(source: DataSource) -> DataConfig:
    """Return an evaluation set's config, with the training data's column settings copied where they apply.

    A setting such as `columns.prompt=question` is copied only if the evaluation rows have a `question`
    column, and the set's own config does not already map or ignore that column.
    """
    data = source.data
    used = get_configured_names(data) | find_template_columns(data)
    ignored = list(data.ignore_columns)
    ignored += [name for name in source.inherited_ignored if normalise_name(name) not in used]
    taken = {normalise_name(name) for name in (*ignored, *filter(None, vars(data.columns).values()))}
    inherited = {
        column: name for column, name in source.inherited_columns.items() if normalise_name(name) not in taken
    }

    def build_config(columns: dict[str, str]) -> DataConfig:
        return replace(data, columns=replace(data.columns, **columns), ignore_columns=ignored)

    if inherited:
        # Read the rows with all inherited column names set, since a CSV file's header is found by such names.
        absent = _find_absent_columns(build_config(inherited), set(map(normalise_name, inherited.values())))
        inherited = {column: name for column, name in inherited.items() if normalise_name(name) not in absent}
    return build_config(inherited)


def _find_absent_columns(data: DataConfig, names: set[str]) -> set[str]:
    """Return those of the column names that none of the held-out rows has."""
    _, held_out = _open_sources(data)
    if not held_out:
        return names
    try:
        for _, row in held_out.read():
            names = names - set(map(normalise_name, row))
            names = {name for name in names if "." not in name or get_nested_field(row, name) is None}
            if not names:
                break
    except RowError as error:
        raise held_out.locate(error) from error
    return names

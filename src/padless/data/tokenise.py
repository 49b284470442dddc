"""Tokenise a dataset in one streaming pass: rows -> dialogues -> rendered text -> token ids -> disk."""

import io
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from itertools import chain, cycle
from pathlib import Path
from typing import Any, NamedTuple

from padless.batch import Kind
from padless.chat.fields import UnparsableValue, normalise_name, parse_flag
from padless.chat.loss_mask import LossMaskSplitter, TextSpans
from padless.chat.messages import IMAGE_NAMES, MEDIA_NAMES, Dialogue, Message, UnusableRow, one_turn
from padless.chat.tokenizer import ChatTokenizer
from padless.config import DataConfig
from padless.data.columns import LABELLED_FALSE, NO_COMPLETE_REPLY, ColumnMap, ColumnMapper, read_label
from padless.data.dialogues import DialogueReader
from padless.data.documents import TextBlock, TextCutter, read_blocks
from padless.data.examples import ExampleWriter, Record, ReportFn
from padless.data.generated import GeneratedRowReader, is_generated
from padless.data.images import THREADS, RowImages
from padless.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, NumberedRows, Row, RowError, RowNumber, RowSource
from padless.errors import UserError
from padless.images.identity import with_tags
from padless.images.table import ImageTableWriter

CHUNK_CHARACTERS = 200_000  # the amount of text that is tokenised in one batch
# A reward is called with these arguments, so a column with such a name gets the prefix `data_`.
REWARD_ARGUMENTS = frozenset(
    {"prompt", "completion", "completion_ids", "truncated", "prompts", "completions"}
)
_WORD = "a"  # stands in for the word before a block of a document, while that block is tokenised
_DIALOGUE_FIELDS = ("prompt", "tools", "raw", "template_kwargs", "continues")  # of `Example.dialogue`
_TOKENISED_COLUMNS = (
    "prompt",
    "messages",
    "text",
    "completion",
    "answer",
    "chosen",
    "rejected",
    *IMAGE_NAMES,
)
# How pandas, R and Excel write an empty cell. `envs/environments.py` has a slightly different list for the
# `seed` column. Merging the two would change how existing datasets are read.
_EMPTY_MARGIN_CELLS = ("", "nan", "na", "n/a", "#n/a", "<na>", "null", "none")


class _RenderedRow(NamedTuple):
    """A row that has gone through the chat template and waits to be tokenised."""

    number: RowNumber
    sequences: list[TextSpans]
    record: Record
    dialogue: dict[str, Any] | None
    message_digest: int
    generated: Row | None  # the row itself, if `padless generate` wrote it
    splits: bool = False  # it is raw text that is cut into several examples if it is too long
    is_first: bool = True  # these two are false for the inner blocks of a long text
    is_last: bool = True
    num_image_tokens: int = 0


def _cut_into_blocks(row: _RenderedRow) -> Iterator[_RenderedRow]:
    """Cut a row's raw text as a `.txt` file's is, since a tokenizer takes over 100 bytes per character."""
    ((bos, text),) = row.sequences
    for index, (block, is_last) in enumerate(read_blocks(io.StringIO(text))):
        yield row._replace(sequences=[["" if index else bos, block]], is_first=not index, is_last=is_last)


def share_lost(num_rows: int, dropped: Mapping[str, int]) -> float:
    """Return the share of rows that were dropped, leaving aside those that are filtered out on purpose."""
    num_filtered = dropped.get(LABELLED_FALSE, 0) + dropped.get(NO_COMPLETE_REPLY, 0)
    return (sum(dropped.values()) - num_filtered) / max(num_rows - num_filtered, 1)


def describe_image_settings(source: RowSource, data: DataConfig, chat: ChatTokenizer) -> list[Any]:
    """Return what decides which images a dataset's rows stand for, and how many tokens each takes."""
    digest = chat.images.processor.digest if chat.images.are_supported else None
    return [digest, data.fetch_images, *map(str, source.folders.values())]


class ExampleBuilder:
    """Tokenises one dataset into a folder of examples. Unusable and overlong rows are dropped and counted.

    Overlong raw text is split instead, if `data.overlong` says so. With a `limit`, reading stops once that
    many examples are stored.
    """

    def __init__(
        self,
        data: DataConfig,
        chat: ChatTokenizer,
        kind: Kind,
        max_length: int,
        table: ImageTableWriter,
        scored: bool = False,
        limit: int | None = None,
    ) -> None:
        self.limit = limit
        self.data = data
        self.chat = chat
        self.scored = scored
        self.kind = kind
        self.max_length = max_length
        self._table, self._images = table, RowImages(data, chat.images, table)
        self._reader = DialogueReader(data, kind, self._images, has_template=not chat.is_plain, scored=scored)
        self._records = RecordBuilder(self._reader.mapper)
        self._splitter = LossMaskSplitter(data, chat, kind, scored)
        self._generated = GeneratedRowReader(data, chat, self._splitter)
        self._dropped: Counter[str] = Counter()  # by reason
        self._first_dropped: dict[str, RowNumber] = {}
        self._num_rows = self._num_documents = self._num_split = 0
        self._splits = False
        self._cutter = TextCutter([], max_length)  # of the raw text that is being written
        self._unwritten_record: Record | None = None  # that text's, until its first example is stored

    def run(self, source: RowSource, folder: Path, report: ReportFn) -> None:
        """Tokenise the dataset into `folder`, calling `report(fraction done, "N rows")` after each chunk."""
        with closing(self._images):
            self._run(source, folder, report)

    def _run(self, source: RowSource, folder: Path, report: ReportFn) -> None:
        fraction_read, limit = 0.0, self.limit

        def on_progress(fraction: float) -> None:
            nonlocal fraction_read
            fraction_read = fraction

        writer = ExampleWriter(folder, self.scored or self.kind == "labelled", limit)
        is_partial = False
        try:
            for chunk in self._render_chunks(source.read(on_progress), source):
                self._write(chunk, writer)
                writer.flush()
                fraction = max(fraction_read, writer.num_examples / limit) if limit else fraction_read
                report(fraction, f"{self._num_rows:,} rows")
                loses_too_many = share_lost(self._num_rows, self._dropped) > self.data.max_dropped
                if limit and (writer.is_full or (loses_too_many and self._num_rows >= limit)):
                    is_partial = True
                    break
            self._images.wait()
        except RowError as error:
            raise source.locate(error) from error
        if not self._num_rows:
            raise UserError(f"{source.name} has no rows.")
        if not is_partial:
            self._reader.mapper.check_all_found()
        notes = [*self._records.notes(self._num_rows), *self._reader.notes(), *self._splitter.notes()]
        if self._num_split:
            notes.append(f"texts split into examples of {self.max_length:,} tokens: {self._num_split:,}")
        self._table.finish()
        writer.finish(
            rows=self._num_rows,
            num_images=len(self._table),
            image_kwargs=self.data.image_kwargs,
            image_settings=describe_image_settings(source, self.data, self.chat)
            if self._images.depends_on_model
            else None,
            is_corpus=self._num_documents == self._num_rows,
            kind=self.kind,
            is_partial=is_partial,
            splits=self._splits,
            notes=notes,
            columns=self._reader.mapper.mapped or {"messages": "messages"},  # as in generated rows
            row_columns=list(self._records.row_columns),
            dropped=[(reason, count, self._first_dropped[reason]) for reason, count in self._dropped.items()],
        )

    def _drop(self, number: RowNumber, reason: str) -> None:
        self._dropped[reason] += 1
        self._first_dropped.setdefault(reason, number)

    def _render_chunks(self, rows: NumberedRows, source: RowSource) -> Iterator[list[_RenderedRow]]:
        """Apply the chat template to the rows, and yield them in chunks of about `CHUNK_CHARACTERS`."""
        chunk: list[_RenderedRow] = []
        num_chars, rendered = 0, None
        for number, row in rows:
            self._images.wait(backlog=2 * THREADS)
            self._images.start_row(number, source.find_folder(number))
            try:
                if isinstance(row, TextBlock):
                    rendered = self._render_block(number, row, rendered)
                else:
                    rendered = self._render(number, row)
                if num_image_tokens := self._images.count_tokens(rendered.sequences):
                    rendered = rendered._replace(num_image_tokens=num_image_tokens)
            except UnusableRow as reason:
                self._drop(number, str(reason))
                continue
            except UnparsableValue as error:
                remedy = f"To leave a column out, name it in {self.data.key('ignore_columns')}."
                raise RowError(number, f"{error} {remedy}") from error
            except UserError as error:
                raise RowError(number, error) from error
            except RecursionError:
                raise RowError(number, "The row is nested too deeply.") from None
            is_whole_text = rendered.splits and not isinstance(row, TextBlock)
            for part in _cut_into_blocks(rendered) if is_whole_text else [rendered]:
                sizes = [sum(map(len, spans)) for spans in part.sequences]
                if max(sizes) > MAX_ROW_CHARACTERS:
                    raise RowError(number, TOO_LARGE)
                chunk.append(part)
                num_chars += sum(sizes) + part.num_image_tokens
                if num_chars > CHUNK_CHARACTERS:
                    yield chunk
                    chunk, num_chars = [], 0
        yield chunk

    def _render(self, number: RowNumber, row: Row) -> _RenderedRow:
        self._num_rows += 1
        generated = row if self.kind == "replies" and not self.scored and is_generated(row) else None
        if generated:
            dialogue, sequences = self._generated.read(row, self._images.mark)
            record = self._records.build_generated(dialogue, row)
        else:
            dialogue = self._reader.read(row)
            if self.kind == "prompts" and self._is_preformatted(dialogue, row):
                dialogue.raw = True
            if dialogue.raw and self._images.keys:
                raise UserError(
                    "This row is plain text with no chat template, so it cannot have an image. Give it a "
                    "`prompt` or `messages` column."
                )
            sequences = self._splitter.split(dialogue)
            record = self._records.build(dialogue, row)
        serialised = _serialise_dialogue(dialogue) if self.kind == "prompts" else None
        is_text = self.kind == "replies" and not generated and "text" in self._reader.mapper.mapped
        splits = is_text and self.data.overlong == "split"
        return _RenderedRow(number, sequences, record, serialised, dialogue.digest, generated, splits)

    def _render_block(self, number: RowNumber, block: TextBlock, before: _RenderedRow | None) -> _RenderedRow:
        """Render a block of a `.txt` document, which continues `before` unless that ended its row."""
        if self.kind != "replies":
            raise UserError(
                "This file has no header, so it is raw text, with no prompts or preferences. If each line is "
                "a prompt, put a first line `prompt` above them."
            )
        text = self._splitter.add_eos(block["text"]) if block.is_last else block["text"]
        if before and not before.is_last:
            return before._replace(sequences=[["", text]], is_first=False, is_last=block.is_last)
        self._num_documents += 1
        return self._render(number, block)._replace(
            sequences=[[self.chat.bos, text.removeprefix(self.chat.bos)]],
            splits=self.data.overlong != "drop",
            is_last=block.is_last,
        )

    def _is_preformatted(self, dialogue: Dialogue, row: Row) -> bool:
        """Return whether a prompt from the `text` column is already chat-formatted, so needs no template.

        A row that `padless generate` wrote has that prompt in `prompt`, and says so in `preformatted`.
        """
        was_text = is_generated(row) and parse_flag(row.get("preformatted"))
        is_text = ("text" in self._reader.mapper.mapped or bool(was_text)) and len(dialogue.prompt) == 1
        return is_text and self.chat.escaper.occurs_in(dialogue.original_prompt)

    def _write(self, chunk: list[_RenderedRow], writer: ExampleWriter) -> None:
        """Tokenise a chunk in one batch, and store the rows that fit `max_length`."""
        texts = [(spans, self._get_lead(row)) for row in chunk for spans in row.sequences]
        encoded = encode_spans(texts, self.chat, lambda pieces: self._encode(pieces, chunk))
        for row in chunk:
            sequences = [next(encoded) for _ in row.sequences]
            if row.splits or not (row.is_first and row.is_last):
                self._write_text(row, sequences[0], writer)
                continue
            if row.generated and (
                problem := self._generated.why_other_prompt(row.generated, sequences[0][0])
            ):
                raise RowError(row.number, problem)
            for spans in sequences:
                if self.scored:
                    # Strip trailing pads, since transformers' classifiers score the last token that is not a
                    # pad.
                    while spans[0][-1:] == [self.chat.pad_id]:
                        spans[0].pop()
                    spans.append([self.chat.pad_id])
                elif not spans[0] and len(spans) > 1:  # without a BOS, a text's first token is the prompt
                    spans[0], spans[1] = spans[1][:1], spans[1][1:]
            length = max(sum(map(len, spans)) for spans in sequences)
            if length > self.max_length:
                self._drop_overlong(row, length, writer)
            elif not all(spans[0] for spans in sequences):
                self._drop(row.number, "with no prompt")
            else:
                writer.add(
                    sequences,
                    length,
                    row.record,
                    row.dialogue,
                    row.message_digest,
                    bool(row.num_image_tokens),
                )

    def _get_lead(self, row: _RenderedRow) -> str:
        """Return the text to put before each of the row's targets while it is tokenised."""
        return _WORD if not row.is_first and row.sequences[0][1].startswith(" ") else self.chat.anchor

    def _write_text(self, row: _RenderedRow, spans: list[list[int]], writer: ExampleWriter) -> None:
        """Store the examples that a block of raw text completes. `spans` has its BOS, and its other ids."""
        if row.is_first:
            self._cutter, self._unwritten_record = TextCutter(spans[0], self.max_length), row.record
        self._splits |= row.splits
        examples = self._cutter.add(spans[1])
        is_overlong = self._cutter.length > self.max_length
        if is_overlong and not row.splits:
            if row.is_last:
                self._drop_overlong(row, self._cutter.length, writer)
            return
        if row.is_last:
            examples.append(self._cutter.last_example())
            self._num_split += is_overlong
        for example in examples:
            writer.add([example], sum(map(len, example)), self._unwritten_record, None, row.message_digest)
            self._unwritten_record = None

    def _drop_overlong(self, row: _RenderedRow, length: int, writer: ExampleWriter) -> None:
        self._drop(row.number, f"over the max_length of {self.max_length:,} tokens")
        writer.add_dropped(length)

    def _encode(self, texts: list[str], chunk: list[_RenderedRow]) -> list[list[int]]:
        """Tokenise a chunk's texts. If the tokenizer rejects a lone surrogate, name the row that has it."""
        try:
            return self.chat.encode(texts)
        except (TypeError, UnicodeError):
            for row in chunk:
                if any("\ud800" <= char <= "\udfff" for spans in row.sequences for char in "".join(spans)):
                    message = "The text holds half of a character (a lone surrogate)."
                    raise RowError(row.number, message) from None
            raise


def encode_spans(
    sequences: list[tuple[TextSpans, str]],
    chat: ChatTokenizer,
    encode: Callable[[list[str]], list[list[int]]],
) -> Iterator[list[list[int]]]:
    """Tokenise all spans in one call of `encode`, and yield each sequence's as lists of token ids.

    SentencePiece adds a space at the start of a text. So every span but the first is tokenised after a lead,
    whose ids are then stripped. Each sequence comes with the lead for its targets, usually `chat.anchor`.
    """
    leads = ["", chat.end_of_turn, chat.anchor, _WORD]
    lead_lengths = dict(zip(leads, map(len, chat.encode(leads))))
    led = [list(zip(chain([""], cycle([lead, chat.end_of_turn])), spans)) for spans, lead in sequences]
    encoded = iter(encode([lead + span for spans in led for lead, span in spans]))
    for spans in led:
        yield [next(encoded)[lead_lengths[lead] :] for lead, _ in spans]


class RecordBuilder:
    """Extracts a row's untokenised values for rewards and losses: `Example.prompt` and `Example.row`."""

    def __init__(self, mapper: ColumnMapper) -> None:
        self._mapper = mapper
        self.row_columns: dict[str, None] = {}  # an ordered set of all the records' keys
        self._num_unanswered = 0

    def build(self, dialogue: Dialogue, row: Row) -> Record:
        columns, prompt = self._mapper.map(row), dialogue.original_prompt
        if self._mapper.kind == "prompts":
            values = self._collect_for_rewards(dialogue, row, columns)
            if not isinstance(prompt, str):
                prompt = list(map(_put_arguments_first, prompt))
        else:
            values = self._collect_for_losses(row, columns)
        self.row_columns.update(dict.fromkeys(values))
        return prompt, values

    def build_generated(self, dialogue: Dialogue, row: Row) -> Record:
        """Return the record of a row of `padless generate`, in which a loss may read `reward`, say."""
        values = {key: value for key, value in row.items() if key not in ("prompt", "messages", "completion")}
        self.row_columns.update(dict.fromkeys(values))
        return dialogue.original_prompt, values

    def notes(self, num_rows: int) -> list[str]:
        if "answer" in self.row_columns and self._num_unanswered:
            return [f"no answer in {self._num_unanswered:,} of {num_rows:,} rows"]
        return []

    def _collect_for_rewards(self, dialogue: Dialogue, row: Row, columns: ColumnMap) -> Row:
        """Return every column but the prompt, for reward functions. `answer` defaults to the row's reply."""
        prompt_key = columns.get("prompt") or columns.get("messages") or columns.get("text")
        values = {
            f"data_{key.strip()}" if normalise_name(key) in REWARD_ARGUMENTS else key: value
            for key, value in row.items()
            if key != prompt_key
        }
        if "answer" in columns:
            values["answer"] = row[columns["answer"]]
        elif "completion" in columns and not isinstance(row[columns["completion"]], list | dict):
            values["answer"] = row[columns["completion"]]
        elif dialogue.replies and dialogue.replies[0]:
            values["answer"] = with_tags(dialogue.replies[0][-1]["content"])
        if values.get("answer") in (None, ""):
            self._num_unanswered += 1
        return values

    def _collect_for_losses(self, row: Row, columns: ColumnMap) -> Row:
        """Return the columns that are not tokenised, with KTO's `labels` or a reward model's `margin`."""
        tokenised = [columns[column] for column in _TOKENISED_COLUMNS if column in columns]
        values = {key: value for key, value in row.items() if key not in tokenised and key not in MEDIA_NAMES}
        if self._mapper.kind == "labelled":
            values["labels"] = [True, False] if "chosen" in columns else [read_label(row, columns["label"])]
        if self._mapper.takes_margin:
            values["margin"] = _read_margin(row, columns["margin"]) if "margin" in columns else 0.0
        return values


def _read_margin(row: Row, key: str) -> float:
    """Read a preference pair's margin. An empty cell means a margin of 0."""
    text = str(row[key]).strip().lower()
    if text in _EMPTY_MARGIN_CELLS:
        return 0.0
    with suppress(ValueError):
        if math.isfinite(margin := float(text)):
            return margin
    raise UserError(f"{key} must be a number such as 0.5, not {str(row[key])[:40]!r}.")


def _put_arguments_first(message: Message) -> Message:
    """Reorder each tool call's dict so that `arguments` comes first.

    Checkpoints store a hash of the dataset that was computed with this order, and resuming compares it.
    """
    if "tool_calls" not in message:
        return message
    calls = [call | {"function": {"arguments": None} | call["function"]} for call in message["tool_calls"]]
    return message | {"tool_calls": calls}


def _serialise_dialogue(dialogue: Dialogue) -> dict[str, Any] | None:
    """Return the prompt messages, tools and template kwargs to store with an RL example.

    Return None if `Example.prompt` alone is enough to rebuild the dialogue.
    """
    fields = {name: value for name in _DIALOGUE_FIELDS if (value := getattr(dialogue, name))}
    original = dialogue.original_prompt
    is_unchanged = fields == {"prompt": one_turn("user", original) if isinstance(original, str) else original}
    # Always store a prompt with tool calls: `Example.prompt` has each call's keys reordered, which would
    # change the text under a template that prints the whole call.
    has_calls = any("tool_calls" in message for message in dialogue.prompt)
    return None if is_unchanged and not has_calls else fields

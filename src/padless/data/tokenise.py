"""One pass from a source's rows to stored examples, a chunk at a time."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from padless.batch import Kind
from padless.chat.dialogue import Dialogue, UnusableRow, one_turn
from padless.chat.fields import normalise_name
from padless.chat.loss_mask import LossMaskSplitter, TextSpans
from padless.chat.messages import MEDIA_NAMES
from padless.chat.tokenizer import ChatTokenizer
from padless.config import DataConfig
from padless.data.columns import ColumnMapper, read_label, read_margin
from padless.data.dialogues import DialogueReader
from padless.data.examples import ExampleWriter, Record
from padless.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Row, RowError, RowSource
from padless.errors import UserError

CHUNK_CHARACTERS = 200_000


class _RenderedRow(NamedTuple):
    number: int
    sequences: list[TextSpans]
    record: Record
    dialogue: dict[str, Any] | None
    message_digest: int


class ExampleBuilder:
    def __init__(
        self, data: DataConfig, chat: ChatTokenizer, kind: Kind, max_length: int, scored: bool = False
    ) -> None:
        self.chat = chat
        self.scored = scored
        self.kind = kind
        self.max_length = max_length
        self.dialogues = DialogueReader(data, kind, has_template=not chat.is_plain, scored=scored)
        self.records = RecordBuilder(self.dialogues.columns)
        self.cutter = LossMaskSplitter(data, chat, kind, scored)
        self.dropped: Counter[str] = Counter()
        self.first_dropped: dict[str, int] = {}
        self.rows = 0

    def run(self, source: RowSource, folder: Path) -> None:
        writer = ExampleWriter(folder, records_count=self.scored or self.kind == "labelled")
        try:
            for chunk in self._chunks(source):
                self._write(chunk, writer)
                writer.flush()
        except RowError as error:
            raise UserError(f"{source.name}, {source.unit} {error.number}: {error}") from error
        if not self.rows:
            raise UserError(f"{source.name} has no rows.")
        self.dialogues.columns.check_all_found()
        writer.finish(
            rows=self.rows,
            notes=[*self.records.notes(self.rows), *self.dialogues.notes(), *self.cutter.notes()],
            columns=self.dialogues.columns.taken,
            row_columns=list(self.records.row_columns),
            dropped=[(why, count, self.first_dropped[why]) for why, count in self.dropped.items()],
        )

    def _drop(self, number: int, why: str) -> None:
        self.dropped[why] += 1
        self.first_dropped.setdefault(why, number)

    def _chunks(self, source: RowSource) -> Iterator[list[_RenderedRow]]:
        chunk: list[_RenderedRow] = []
        characters = 0
        for number, row in source.read():
            self.rows += 1
            try:
                dialogue = self.dialogues.read(row)
                if self.kind == "prompts" and self._is_formatted(dialogue):
                    dialogue.raw = True
                sequences = self.cutter.cut(dialogue)
                record = self.records.of(dialogue, row)
            except UnusableRow as why:
                self._drop(number, str(why))
                continue
            except UserError as error:
                raise RowError(number, error) from error
            except RecursionError:
                raise RowError(number, "The row is nested too deeply.") from None
            sizes = [sum(map(len, pieces)) for pieces in sequences]
            if max(sizes) > MAX_ROW_CHARACTERS:
                raise RowError(number, TOO_LARGE)
            stored = _serialise_dialogue(dialogue) if self.kind == "prompts" else None
            chunk.append(_RenderedRow(number, sequences, record, stored, dialogue.digest))
            characters += sum(sizes)
            if characters > CHUNK_CHARACTERS:
                yield chunk
                chunk, characters = [], 0
        yield chunk

    def _is_formatted(self, dialogue: Dialogue) -> bool:
        """A `text` prompt that marks its own turns takes no template."""
        is_text = "text" in self.dialogues.columns.taken and len(dialogue.prompt) == 1
        return is_text and self.chat.escaper.are_in(dialogue.written)

    def _write(self, chunk: list[_RenderedRow], writer: ExampleWriter) -> None:
        # A later piece is tokenised after a lead that is then removed, or it would count as a text's start.
        leads = (self.chat.end_of_turn, self.chat.anchor)
        skips = [len(ids) for ids in self.chat.encode(list(leads))]
        texts = [
            leads[place % 2] + piece if place else piece
            for cut in chunk
            for pieces in cut.sequences
            for place, piece in enumerate(pieces)
        ]
        encoded = iter(self._encode(texts, chunk))
        for number, cut, record, dialogue, message_digest in chunk:
            sequences = [
                [next(encoded)[skips[place % 2] if place else 0 :] for place in range(len(pieces))]
                for pieces in cut
            ]
            for pieces in sequences:
                if self.scored:
                    # transformers' classifiers read the last token that is not a pad.
                    while pieces[0][-1:] == [self.chat.pad_id]:
                        pieces[0].pop()
                    pieces.append([self.chat.pad_id])
                elif not pieces[0] and len(pieces) > 1:  # text without a BOS starts from its first token
                    pieces[0], pieces[1] = pieces[1][:1], pieces[1][1:]
            length = max(sum(map(len, pieces)) for pieces in sequences)
            if length > self.max_length:
                self._drop(number, f"over the max_length of {self.max_length:,} tokens")
                writer.drop(length)
            elif not all(pieces[0] for pieces in sequences):
                self._drop(number, "with no prompt")
            else:
                writer.add(sequences, length, record, dialogue, message_digest)

    def _encode(self, texts: list[str], chunk: list[_RenderedRow]) -> list[list[int]]:
        try:
            return self.chat.encode(texts)
        except (TypeError, UnicodeError):
            for cut in chunk:
                if any("\ud800" <= char <= "\udfff" for pieces in cut.sequences for char in "".join(pieces)):
                    raise RowError(
                        cut.number, "The text holds half of a character (a lone surrogate)."
                    ) from None
            raise


# MERGED: What a recipe and a reward are given for a row: its prompt as written, its answer and its other columns.

# A reward is called with these beside the row's columns.
REWARD_ARGUMENTS = frozenset(
    {"prompt", "completion", "completion_ids", "truncated", "prompts", "completions"}
)
_DIALOGUE_FIELDS = ("prompt", "tools", "raw", "template_kwargs", "continues")
# Where a recipe learns replies, the example's tokens hold these.
_TOKENISED_ROLES = ("prompt", "messages", "text", "completion", "answer", "chosen", "rejected")


def _put_arguments_first(turn: dict[str, Any]) -> dict[str, Any]:
    """Records are part of the fingerprint, and checkpoints know them with `arguments` first."""
    if "tool_calls" not in turn:
        return turn
    calls = [call | {"function": {"arguments": None} | call["function"]} for call in turn["tool_calls"]]
    return turn | {"tool_calls": calls}


def _serialise_dialogue(dialogue: Dialogue) -> dict[str, Any] | None:
    """What an episode starts from, as `Dialogue`'s fields. None if the prompt as written is all of it."""
    fields = {name: value for name in _DIALOGUE_FIELDS if (value := getattr(dialogue, name))}
    written = dialogue.written
    is_all = fields == {"prompt": one_turn("user", written) if isinstance(written, str) else written}
    # The record has a call's keys in another order, which some templates print.
    return None if is_all and not any("tool_calls" in turn for turn in dialogue.prompt) else fields


class RecordBuilder:
    def __init__(self, columns: ColumnMapper) -> None:
        self.columns = columns
        self.row_columns: dict[str, None] = {}
        self.unanswered = 0

    def of(self, dialogue: Dialogue, row: Row) -> Record:
        parts = self.columns.of(row)
        if self.columns.kind != "prompts":
            return self._beside_replies(dialogue, row, parts)
        prompt_key = parts.get("prompt") or parts.get("messages") or parts.get("text")
        others = {
            f"data_{key.strip()}" if normalise_name(key) in REWARD_ARGUMENTS else key: value
            for key, value in row.items()
            if key != prompt_key
        }
        if "answer" in parts:
            others["answer"] = row[parts["answer"]]
        elif "completion" in parts and not isinstance(row[parts["completion"]], list | dict):
            others["answer"] = row[parts["completion"]]
        elif dialogue.replies and dialogue.replies[0]:
            others["answer"] = dialogue.replies[0][-1]["content"]
        self.unanswered += others.get("answer") in (None, "")
        self.row_columns.update(dict.fromkeys(others))
        written = dialogue.written
        return written if isinstance(written, str) else list(map(_put_arguments_first, written)), others

    def _beside_replies(self, dialogue: Dialogue, row: Row, parts: dict[str, str]) -> Record:
        learnt = [parts[part] for part in _TOKENISED_ROLES if part in parts]
        others = {key: value for key, value in row.items() if key not in learnt and key not in MEDIA_NAMES}
        if self.columns.kind == "labelled":
            others["labels"] = [True, False] if "chosen" in parts else [read_label(row, parts["label"])]
        if self.columns.takes_margin:
            others["margin"] = read_margin(row, parts["margin"]) if "margin" in parts else 0.0
        self.row_columns.update(dict.fromkeys(others))
        return dialogue.written, others

    def notes(self, rows: int) -> list[str]:
        unanswered = self.unanswered if "answer" in self.row_columns else 0
        return [f"no answer in {unanswered:,} of {rows:,} rows"] if unanswered else []

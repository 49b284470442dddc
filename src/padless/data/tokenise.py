"""One pass from a source's rows to stored examples, a chunk at a time."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from padless.batch import Kind
from padless.config import DataConfig
from padless.data.chat import Chat
from padless.data.dialogues import Dialogues
from padless.data.pieces import Cutter, Pieces
from padless.data.records import Records, as_stored
from padless.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, RowError, Source, Unusable
from padless.data.store import Record, Writer
from padless.data.turns import Dialogue
from padless.errors import UserError

CHUNK_CHARACTERS = 200_000


class _Cut(NamedTuple):
    number: int
    sequences: list[Pieces]
    record: Record
    dialogue: dict[str, Any] | None
    message_digest: int


class Tokenising:
    def __init__(
        self, data: DataConfig, chat: Chat, kind: Kind, max_length: int, scored: bool = False
    ) -> None:
        self.chat = chat
        self.scored = scored
        self.kind = kind
        self.max_length = max_length
        self.dialogues = Dialogues(data, kind, has_template=not chat.is_plain, scored=scored)
        self.records = Records(self.dialogues.columns)
        self.cutter = Cutter(data, chat, kind, scored)
        self.dropped: Counter[str] = Counter()
        self.first_dropped: dict[str, int] = {}
        self.rows = 0

    def run(self, source: Source, folder: Path) -> None:
        writer = Writer(folder, records_count=self.scored or self.kind == "labelled")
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

    def _chunks(self, source: Source) -> Iterator[list[_Cut]]:
        chunk: list[_Cut] = []
        characters = 0
        for number, row in source.read():
            self.rows += 1
            try:
                dialogue = self.dialogues.read(row)
                if self.kind == "prompts" and self._is_formatted(dialogue):
                    dialogue.raw = True
                sequences = self.cutter.cut(dialogue)
                record = self.records.of(dialogue, row)
            except Unusable as why:
                self._drop(number, str(why))
                continue
            except UserError as error:
                raise RowError(number, error) from error
            except RecursionError:
                raise RowError(number, "The row is nested too deeply.") from None
            sizes = [sum(map(len, pieces)) for pieces in sequences]
            if max(sizes) > MAX_ROW_CHARACTERS:
                raise RowError(number, TOO_LARGE)
            stored = as_stored(dialogue) if self.kind == "prompts" else None
            chunk.append(_Cut(number, sequences, record, stored, dialogue.digest))
            characters += sum(sizes)
            if characters > CHUNK_CHARACTERS:
                yield chunk
                chunk, characters = [], 0
        yield chunk

    def _is_formatted(self, dialogue: Dialogue) -> bool:
        """A `text` prompt that marks its own turns takes no template."""
        is_text = "text" in self.dialogues.columns.taken and len(dialogue.prompt) == 1
        return is_text and self.chat.markers.are_in(dialogue.written)

    def _write(self, chunk: list[_Cut], writer: Writer) -> None:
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

    def _encode(self, texts: list[str], chunk: list[_Cut]) -> list[list[int]]:
        try:
            return self.chat.encode(texts)
        except (TypeError, UnicodeError):
            for cut in chunk:
                if any("\ud800" <= char <= "\udfff" for pieces in cut.sequences for char in "".join(pieces)):
                    raise RowError(
                        cut.number, "The text holds half of a character (a lone surrogate)."
                    ) from None
            raise

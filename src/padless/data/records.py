"""What a recipe and a reward are given for a row: its prompt as written, its answer and its other columns."""

from typing import Any

from padless.data.columns import Columns
from padless.data.literals import label_of, margin_of
from padless.data.media import MEDIA
from padless.data.rows import Row, plain_name
from padless.data.store import Record
from padless.data.turns import Dialogue, one_turn

# A reward is called with these beside the row's columns.
REWARD_ARGUMENTS = frozenset(
    {"prompt", "completion", "completion_ids", "truncated", "prompts", "completions"}
)
_DIALOGUE_FIELDS = ("prompt", "tools", "raw", "template_kwargs", "continues")
# Where a recipe learns replies, the example's tokens hold these.
_LEARNT_PARTS = ("prompt", "messages", "text", "completion", "answer", "chosen", "rejected")


def _recorded(turn: dict[str, Any]) -> dict[str, Any]:
    """Records are part of the fingerprint, and checkpoints know them with `arguments` first."""
    if "tool_calls" not in turn:
        return turn
    calls = [call | {"function": {"arguments": None} | call["function"]} for call in turn["tool_calls"]]
    return turn | {"tool_calls": calls}


def as_stored(dialogue: Dialogue) -> dict[str, Any] | None:
    """What an episode starts from, as `Dialogue`'s fields. None if the prompt as written is all of it."""
    fields = {name: value for name in _DIALOGUE_FIELDS if (value := getattr(dialogue, name))}
    written = dialogue.written
    is_all = fields == {"prompt": one_turn("user", written) if isinstance(written, str) else written}
    # The record has a call's keys in another order, which some templates print.
    return None if is_all and not any("tool_calls" in turn for turn in dialogue.prompt) else fields


class Records:
    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        self.row_columns: dict[str, None] = {}
        self.unanswered = 0

    def of(self, dialogue: Dialogue, row: Row) -> Record:
        parts = self.columns.of(row)
        if self.columns.kind != "prompts":
            return self._beside_replies(dialogue, row, parts)
        prompt_key = parts.get("prompt") or parts.get("messages") or parts.get("text")
        others = {
            f"data_{key.strip()}" if plain_name(key) in REWARD_ARGUMENTS else key: value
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
        return written if isinstance(written, str) else list(map(_recorded, written)), others

    def _beside_replies(self, dialogue: Dialogue, row: Row, parts: dict[str, str]) -> Record:
        learnt = [parts[part] for part in _LEARNT_PARTS if part in parts]
        others = {key: value for key, value in row.items() if key not in learnt and key not in MEDIA}
        if self.columns.kind == "labelled":
            others["labels"] = [True, False] if "chosen" in parts else [label_of(row, parts["label"])]
        if self.columns.takes_margin:
            others["margin"] = margin_of(row, parts["margin"]) if "margin" in parts else 0.0
        self.row_columns.update(dict.fromkeys(others))
        return dialogue.written, others

    def notes(self, rows: int) -> list[str]:
        unanswered = self.unanswered if "answer" in self.row_columns else 0
        return [f"no answer in {unanswered:,} of {rows:,} rows"] if unanswered else []

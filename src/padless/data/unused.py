"""Columns that play no part, but whose name says that the row means something else without them."""

from typing import Any

from padless.batch import Messages
from padless.data.columns import LABELS, USUAL_NAMES, Columns
from padless.data.literals import as_flag, is_null
from padless.data.media import MEDIA, is_media, is_needed, placeholder_in
from padless.data.rows import MAX_COLUMNS, Row, ignoring, plain_name
from padless.errors import UserError

# By a name's last word, so that `sql_context` is one.
MATERIAL = frozenset(
    {"context", "contexts", "passage", "passages", "paragraph", "document", "documents", "article", "story"}
    | {"choices", "options", "history"}
)
REPLIES = (*USUAL_NAMES["completion"], *USUAL_NAMES["answer"], *USUAL_NAMES["chosen"])


class Unused:
    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        self._by_keys: dict[tuple[str, ...], list[tuple[str, str]]] = {}

    def check_reply(self, row: Row, parts: dict[str, str], turns: Messages) -> None:
        for key, doubt in self._doubts(row, parts) if turns and turns[-1]["role"] == "user" else ():
            if doubt == "reply" and not is_null(row[key]) and row[key] not in ("", []):
                raise UserError(
                    f"The messages end in a question, and {key} is not learnt. Make it their reply with "
                    f"data.columns.prompt={parts['messages']}, or leave it out with "
                    f"{ignoring(self.columns.ignored, key)}."
                )

    def check(self, row: Row, parts: dict[str, str], prompt: Messages, replies: list[Messages]) -> None:
        for key, doubt in self._doubts(row, parts):
            value, ignore = row[key], ignoring(self.columns.ignored, key)
            if doubt == "label" and replies and as_flag(value) is False:
                drop = f"leave such rows out with data.columns.label={key}"
                remedy = f"Either {drop}, or keep them all with {ignore}."
                if str(value).strip().lower() != "false":  # 0 and `no` are as often a class
                    remedy = (
                        f"If it is a class, keep every row with {ignore}. If it marks bad replies, {drop}."
                    )
                raise UserError(f"{key} is {value}, yet the reply would be taken as a good one. {remedy}")
            if doubt == "material" and not _is_shown(value, [prompt, *replies]):
                below = f"below the prompt with data.columns.input={key}, or "
                free = "prompt" in parts and "input" not in parts and isinstance(value, str)
                raise UserError(
                    f"The model would not see the column {key}. Put it {below * free}where you like with "
                    f"data.prompt_template, as in \"'{{{key}}} {{prompt}}'\", or leave it out with {ignore}."
                )

    def check_media(self, row: Row, parts: dict[str, str], dialogue: list[Messages]) -> None:
        columns, is_waived = self.columns, not self.columns.ignored.isdisjoint(MEDIA)
        for key, value in row.items():
            if (
                key in parts.values()
                or not value
                or is_null(value)
                or (name := plain_name(key)) in columns.fields
            ):
                continue
            if name in columns.ignored:
                is_waived |= is_media(value)
            elif is_needed(name, value, dialogue, is_plain_text="text" in parts):
                raise UserError(
                    f"The column {key} holds images or other media, and padless trains on text alone. "
                    f"To go on without showing it to the model, set {ignoring(columns.ignored, key)}."
                )
        if not is_waived and (tag := next(filter(None, map(placeholder_in, dialogue)), None)):
            raise UserError(
                f"The prompt has the placeholder {tag}, and padless trains on text alone. "
                "If the tag is meant as text, set data.strict_columns=false."
            )

    def _doubts(self, row: Row, parts: dict[str, str]) -> list[tuple[str, str]]:
        keys = tuple(row)
        if keys not in self._by_keys:
            if len(self._by_keys) > MAX_COLUMNS:
                self._by_keys.clear()
            self._by_keys[keys] = [(key, doubt) for key in keys if (doubt := self._doubt(key, parts))]
        return self._by_keys[keys]

    def _doubt(self, key: str, parts: dict[str, str]) -> str | None:
        columns, name = self.columns, plain_name(key)
        if key in parts.values() or name in columns.fields | columns.ignored or "text" in parts:
            return None
        if name in LABELS:
            takes_reply = columns.kind == "replies" or (columns.kind == "prompts" and "answer" not in parts)
            return "label" if takes_reply and not parts.keys() & {"chosen", "label"} else None
        if name in REPLIES and columns.kind == "replies" and "messages" in parts:
            return None if "chosen" in parts else "reply"
        # Where the user has said what the prompt is, its other usual names are no longer in doubt.
        guessed = "prompt" in parts and "prompt" not in columns.asked and not columns.fields
        if name.rpartition("_")[2] in MATERIAL or (guessed and name in USUAL_NAMES["prompt"]):
            return "material"
        return None


def _is_shown(value: Any, dialogue: list[Messages]) -> bool:
    """Whether the turns have the value's text already. Numbers and flags are no reading matter."""
    if isinstance(value, dict):
        return _is_shown([item for key, item in value.items() if key not in ("role", "from")], dialogue)
    if isinstance(value, list):
        return all(_is_shown(item, dialogue) for item in value)
    if not isinstance(value, str) or value.strip() in ("", "[]"):
        return True
    return any(value.strip() in turn["content"] for turns in dialogue for turn in turns)

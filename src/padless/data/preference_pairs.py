"""The chosen and the rejected side of a row, and the prompt that they have in common."""

import re
from os.path import commonprefix
from typing import Any

from padless.batch import Messages
from padless.chat.dialogue import Dialogue, UnusableRow, one_turn
from padless.chat.fields import ROLES
from padless.chat.messages import to_messages
from padless.data.rows import Row
from padless.errors import UserError


def read_sides(row: Row, keys: list[str]) -> list[Messages]:
    if any(row[key] is None for key in keys):
        raise UnusableRow("with no reply")
    sides = [to_messages(row[key], "assistant", key) for key in keys]
    if not all(sides):
        raise UnusableRow("with no reply")
    if len({side[0]["role"] == "assistant" for side in sides}) > 1:
        raise UserError("chosen and rejected must both be replies, or both be whole dialogues.")
    return sides


def includes_prompt(side: Any) -> bool:
    """Of a side that is not a list of messages."""
    return isinstance(side, str) and is_hh_transcript(side)


def split_shared_turns(sides: list[Messages]) -> Dialogue:
    """The prompt is the turns that the sides have in common."""
    start = 0
    while start < min(map(len, sides)) - 1 and sides[0][start] == sides[-1][start]:
        start += 1
    if any(side[start]["role"] != "assistant" for side in sides):
        raise UnusableRow("where chosen and rejected first differ in a message that is not the assistant's")
    return Dialogue(sides[0][:start], [side[start:] for side in sides])


def prepend_missing_turns(dialogue: Dialogue, written: Messages) -> bool:
    """Put the prompt column's opening turns first, if the sides lack them. False if they lack others."""
    turns = [turn for part in (dialogue.prompt, *dialogue.replies) for turn in part]
    texts = {
        role: "\n".join(t["content"] for t in turns if t["role"] == role)
        for role in {t["role"] for t in written}
    }
    lacking = [turn for turn in written if turn["content"].strip() not in texts[turn["role"]]]
    if not lacking:
        return True
    if lacking != written[: len(lacking)] or lacking[-1]["role"] == "user" or turns[0]["role"] == "system":
        return False
    dialogue.prompt = lacking + dialogue.prompt
    return True


def split_shared_text(sides: list[str], has_template: bool) -> Dialogue:
    """The prompt is the common start, up to a transcript's last whole turn or to the last whole word."""
    common = commonprefix(sides)  # noqa: RUF071  (text, not paths)
    if is_hh_transcript(common):
        start = common.rindex(_HH_ASSISTANT) + len(_HH_ASSISTANT)
        if has_template:
            prompt = parse_hh_transcript(common[: start - len(_HH_ASSISTANT)])
            if prompt[-1]["role"] == "assistant":  # the reply began a turn earlier
                start = common.index(_HH_ASSISTANT, max(common.rfind("\n\nHuman:", 0, start), 0)) + len(
                    _HH_ASSISTANT
                )
                prompt.pop()
            return Dialogue(prompt, [one_turn("assistant", side[start:].removeprefix(" ")) for side in sides])
    else:
        start = len(common[: max(common.rfind(" "), common.rfind("\n"), 0)].rstrip())
    if not start:
        raise UnusableRow("where chosen and rejected share no prompt (is data.columns.prompt needed?)")
    replies = [one_turn("assistant", side[start:]) for side in sides]
    return Dialogue(one_turn("user", common[:start]), replies, common[:start], raw=True)


# Transcripts, as in HH-RLHF, mark their turns in the text.
_HH_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_HH_ASSISTANT = "\n\nAssistant:"


def is_hh_transcript(text: str) -> bool:
    return text.lstrip().startswith("Human:") and _HH_ASSISTANT in text


def parse_hh_transcript(text: str) -> Messages:
    """Consecutive turns of one speaker are joined, since many templates insist on alternation."""
    parts = _HH_SPEAKER.split(text)[1:]
    messages: Messages = []
    for speaker, content in zip(parts[::2], parts[1::2]):
        role = ROLES[speaker.lower()]
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += "\n\n" + content
        else:
            messages.append({"role": role, "content": content})
    return messages

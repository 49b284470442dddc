"""Read the chosen and the rejected column of a preference pair, and find the prompt that they share."""

import re
from os.path import commonprefix
from typing import Any

from padless.batch import Messages
from padless.chat.messages import ROLES, Dialogue, MarkFn, UnusableRow, one_turn, to_messages
from padless.data.rows import Row
from padless.errors import UserError

NO_SHARED_PROMPT = "where chosen and rejected share no prompt"  # a reason for dropping a row
# HH-RLHF gives each dialogue as one string, with "\n\nHuman:" and "\n\nAssistant:" before the turns.
_HH_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_HH_ASSISTANT = "\n\nAssistant:"


def read_sides(row: Row, keys: list[str], mark: MarkFn) -> list[Messages]:
    """Return the chosen and the rejected column as messages: both are replies, or both whole dialogues."""
    if any(row[key] is None for key in keys):
        raise UnusableRow("with no reply")
    sides = [to_messages(row[key], "assistant", key, mark) for key in keys]
    if not all(sides):
        raise UnusableRow("with no reply")
    if len({side[0]["role"] == "assistant" for side in sides}) > 1:
        raise UserError("chosen and rejected must both be replies, or both be whole dialogues.")
    return sides


def is_hh_transcript(value: Any) -> bool:
    """Return whether the value is a whole dialogue in one string, in the style of HH-RLHF."""
    return isinstance(value, str) and value.lstrip().startswith("Human:") and _HH_ASSISTANT in value


def split_shared_turns(sides: list[Messages]) -> Dialogue:
    """Split whole chosen and rejected dialogues into a prompt (their common start) and two replies."""
    start = 0
    while start < min(map(len, sides)) - 1 and sides[0][start] == sides[-1][start]:
        start += 1
    if any(side[start]["role"] != "assistant" for side in sides):
        raise UnusableRow("where chosen and rejected first differ in a message that is not the assistant's")
    return Dialogue(sides[0][:start], [side[start:] for side in sides])


def split_shared_text(sides: list[str], has_template: bool) -> Dialogue:
    """Split the chosen and rejected strings into a common prompt and two replies.

    The prompt ends at the last "Assistant:" of the common prefix in HH-RLHF data, and otherwise after that
    prefix's last whole word.
    """
    common = commonprefix(sides)  # noqa: RUF071  (text, not paths)
    if is_hh_transcript(common):
        start = common.rindex(_HH_ASSISTANT) + len(_HH_ASSISTANT)
        if has_template:
            prompt = _parse_hh_transcript(common[: start - len(_HH_ASSISTANT)])
            if prompt[-1]["role"] == "assistant":  # the reply began a turn earlier
                last_human = max(common.rfind("\n\nHuman:", 0, start), 0)
                start = common.index(_HH_ASSISTANT, last_human) + len(_HH_ASSISTANT)
                prompt.pop()
            return Dialogue(prompt, [one_turn("assistant", side[start:].removeprefix(" ")) for side in sides])
    else:
        start = len(common[: max(common.rfind(" "), common.rfind("\n"), 0)].rstrip())
    if not start:
        raise UnusableRow(NO_SHARED_PROMPT)
    replies = [one_turn("assistant", side[start:]) for side in sides]
    return Dialogue(one_turn("user", common[:start]), replies, common[:start], raw=True)


def prepend_missing_turns(dialogue: Dialogue, prompt_column: Messages) -> bool:
    """Prepend the prompt column's opening messages, such as a system message, if the dialogue lacks them.

    Return False if the dialogue lacks other messages of the column, so that the two disagree.
    """
    messages = [message for part in (dialogue.prompt, *dialogue.replies) for message in part]
    texts = {
        role: "\n".join(message["content"] for message in messages if message["role"] == role)
        for role in {message["role"] for message in prompt_column}
    }
    missing = [turn for turn in prompt_column if turn["content"].strip() not in texts[turn["role"]]]
    if not missing:
        return True
    lacks_only_opening = missing == prompt_column[: len(missing)] and missing[-1]["role"] != "user"
    if not lacks_only_opening or messages[0]["role"] == "system":
        return False
    dialogue.prompt = missing + dialogue.prompt
    return True


def _parse_hh_transcript(text: str) -> Messages:
    """Split an HH-RLHF string into messages, joining one speaker's turns since templates need alternation."""
    pieces = _HH_SPEAKER.split(text)[1:]
    messages: Messages = []
    for speaker, content in zip(pieces[::2], pieces[1::2]):
        role = ROLES[speaker.lower()]
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += "\n\n" + content
        else:
            messages.append({"role": role, "content": content})
    return messages

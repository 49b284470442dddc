"""Extracts the final reply from a completion, without its reasoning or the chat template's markers."""

import re
from collections.abc import Iterable
from contextlib import suppress

from padless.batch import Completion, Messages
from padless.chat.messages import REASONING_FIELDS, Message
from padless.chat.tokenizer import PROBE_QUESTION, ChatTokenizer
from padless.errors import UserError

# Common models' reasoning markers. They are listed because not all can be found from the chat template: it
# may drop reasoning, or the prompt may be raw text.
BEFORE_REASONING = ("<think>", "[THINK]", "<|START_THINKING|>", "<|channel>thought", "<|channel|>analysis")
BEFORE_REPLY = (
    *("</think>", "[/THINK]", "<|END_THINKING|>", "<channel|>"),
    *("<|START_RESPONSE|>", "<|channel|>final<|message|>"),
)
AFTER_REPLY = ("<|END_RESPONSE|>",)

_REPLY, _REASONING = "Padless replies", "Padless reasons"


class ReplyExtractor:
    """Extracts a completion's final answer text, without reasoning or markers such as `</think>`.

    It knows the markers of common models, and finds others in the policy's chat template.
    """

    def __init__(self, chat: ChatTokenizer | None = None) -> None:
        self._chat = chat
        self._before_reasoning = list(BEFORE_REASONING)
        self._before_reply = list(BEFORE_REPLY)
        self._after_reply = list(AFTER_REPLY)
        self._generation_prompt = ""  # what the template writes between the user's text and the assistant's
        if chat is not None:
            for reasoning in ({}, dict.fromkeys(REASONING_FIELDS, _REASONING)):
                with suppress(UserError):  # a template may reject a message with reasoning
                    self._add_markers(chat, {"role": "assistant", "content": _REPLY, **reasoning})
        self._reasoning_start = _compile_markers(self._before_reasoning)
        self._reply_start = _compile_markers(self._before_reply)
        self._reply_end = _compile_markers(self._before_reasoning + self._after_reply)
        any_start = _compile_markers(self._before_reasoning + self._before_reply)
        self._assistant_header = any_start.split(self._generation_prompt)[0].strip()

    def reply(self, completion: Completion) -> str:
        """Return the completion's final reply, which is empty if its reasoning never ends."""
        *earlier, reply = self._reply_start.split(completion.text)
        if not earlier and self._starts_in_reasoning(completion):
            return ""
        reply = self._reply_end.split(reply, maxsplit=1)[0]
        return reply.lstrip() if earlier else reply

    def _add_markers(self, chat: ChatTokenizer, reply: Message) -> None:
        """Render a dummy reply, and record what the chat template puts around its reasoning and answer."""
        prompt = chat.render([PROBE_QUESTION], generate=True)
        self._generation_prompt = prompt.rpartition(PROBE_QUESTION["content"])[2]
        head, _, tail = chat.render([PROBE_QUESTION, reply]).rpartition(_REPLY)
        before_reasoning, reasoning, after_reasoning = head.rpartition(_REASONING)
        if reasoning:
            self._before_reply.append(after_reasoning)
            if before_reasoning.startswith(prompt):
                self._before_reasoning.append(before_reasoning[len(prompt) :])
        elif head.startswith(prompt):
            self._before_reply.append(head[len(prompt) :])
        self._after_reply += re.findall(r"<[^<>]+>", tail)[:1]

    def _starts_in_reasoning(self, completion: Completion) -> bool:
        """Return whether the prompt left a reasoning block open, as one that ends in `<think>` does."""
        if not self._chat:
            return False
        example, turns = completion.example, completion.turns
        prompt = self._chat.decode(turns[-1].prompt_ids if turns else example.sequences[0].tokens)
        if not self._reasoning_start.split(prompt)[-1].strip():
            return bool(prompt.strip())
        # The prompt does not end in `<think>`. Look for an unclosed one only in an assistant turn that the
        # prompt has started, since other turns may merely mention the tag.
        prefill, messages = "", example.prompt
        if self._assistant_header and self._assistant_header in prompt:
            prefill = prompt.rpartition(self._assistant_header)[2]
        elif len(turns) < 2 and isinstance(messages, list) and messages[-1]["role"] == "assistant":
            prefill = str(messages[-1]["content"])
        return bool(self._reasoning_start.search(self._reply_start.split(prefill)[-1]))


def dialogue_before(completion: Completion, reply: str, as_seen: bool = True) -> tuple[Messages, str]:
    """Return the messages before a completion's last reply, and that reply.

    With `as_seen` they are what the policy saw, which includes the row's system message and history, and the
    reply includes any start that the prompt gave it. Otherwise the prompt is as the data has it.
    """
    prompt, dialogue = completion.example.prompt, completion.example.dialogue
    if completion.messages is not None:  # an episode
        return completion.messages[: completion.prompt_messages] + completion.after_prompt[:-1], reply
    if not (as_seen and dialogue):
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt, reply
    if dialogue.get("continues"):
        return dialogue["prompt"][:-1], dialogue["prompt"][-1]["content"] + reply
    return dialogue["prompt"], reply


def _compile_markers(markers: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of the markers, the longest first, however they are spaced.

    A marker of plain words, such as "Assistant:", is left out, because a reply could contain it.
    """
    distinctive = {marker for marker in markers if re.search(r"[^\w\s:]", marker)}
    ordered = sorted(distinctive, key=lambda marker: (-len(marker), marker))
    return re.compile("|".join(r"\s*".join(map(re.escape, marker.split())) for marker in ordered))

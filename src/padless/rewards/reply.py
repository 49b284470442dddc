"""The reply within a completion: without the reasoning, or the marks that a template puts round it."""

import re
from collections.abc import Iterable
from contextlib import suppress

from padless.batch import Completion
from padless.envs.context import Chat
from padless.errors import UserError

# Models write these even where their template does not, as when it drops reasoning or the prompt is raw text.
BEFORE_REASONING = ("<think>", "[THINK]", "<|START_THINKING|>", "<|channel>thought", "<|channel|>analysis")
BEFORE_REPLY = (
    *("</think>", "[/THINK]", "<|END_THINKING|>", "<channel|>"),
    *("<|START_RESPONSE|>", "<|channel|>final<|message|>"),
)
AFTER_REPLY = ("<|END_RESPONSE|>",)

_QUESTION = {"role": "user", "content": "Padless asks"}
_REPLY, _REASONING = "Padless replies", "Padless reasons"


class ReplyExtractor:
    """A template's own marks are learnt by rendering a made-up reply, with and without reasoning."""

    def __init__(self, chat: Chat | None = None) -> None:
        self.chat = chat
        reasoning, before, after = list(BEFORE_REASONING), list(BEFORE_REPLY), list(AFTER_REPLY)
        header = ""
        for fields in ((), ("reasoning_content", "reasoning", "thinking")):
            if chat is None:
                break
            with suppress(UserError):  # a template may refuse reasoning
                prompt = chat.render([_QUESTION], generate=True)
                header = prompt.rpartition(_QUESTION["content"])[2]
                reply = {"role": "assistant", "content": _REPLY} | dict.fromkeys(fields, _REASONING)
                head, _, tail = chat.render([_QUESTION, reply]).rpartition(_REPLY)
                opening, reasoned, between = head.rpartition(_REASONING)
                if reasoned:
                    before.append(between)
                    reasoning += [opening[len(prompt) :]] * opening.startswith(prompt)
                elif head.startswith(prompt):
                    before.append(head[len(prompt) :])
                after += re.findall(r"<[^<>]+>", tail)[:1]
        self._before, self._end = _any_of(before), _any_of(reasoning + after)
        self._opener = _any_of(reasoning)
        self._header = _any_of(reasoning + before).split(header)[0].strip()  # of the assistant's turn

    def reply(self, completion: Completion) -> str:
        """Empty if the reasoning never ends."""
        *earlier, reply = self._before.split(completion.text)
        if not earlier and self._starts_in_reasoning(completion):
            return ""
        reply = self._end.split(reply, maxsplit=1)[0]
        return reply.lstrip() if earlier else reply

    def _starts_in_reasoning(self, completion: Completion) -> bool:
        if not self.chat:
            return False
        example, turns = completion.example, completion.turns
        prompt = self.chat.decode(turns[-1].prompt_ids if turns else example.sequences[0].tokens)
        if not self._opener.split(prompt)[-1].strip():
            return bool(prompt.strip())
        # Further back, only the turn that the completion continues counts: others may speak of a mark.
        begun = ""
        if self._header and self._header in prompt:
            begun = prompt.rpartition(self._header)[2]
        elif (
            len(turns) < 2 and isinstance(example.prompt, list) and example.prompt[-1]["role"] == "assistant"
        ):
            begun = str(example.prompt[-1]["content"])
        return bool(self._opener.search(self._before.split(begun)[-1]))


def _any_of(marks: Iterable[str]) -> re.Pattern[str]:
    """However a mark is spaced. One of plain words is left out, since a reply could hold it."""
    tagged = sorted(
        {mark for mark in marks if re.search(r"[^\w\s:]", mark)}, key=lambda mark: (-len(mark), mark)
    )
    return re.compile("|".join(r"\s*".join(map(re.escape, mark.split())) for mark in tagged))

"""Every chat template that TRL bundles gives correct loss masks, or is refused for a true reason.

The judge knows only `apply_chat_template` and the stored tokens.
"""

import json
import re
from collections import Counter
from functools import lru_cache
from itertools import groupby
from pathlib import Path

from padless.errors import UserError
from tests.chat.bundled import (
    CALL,
    NAMES,
    RESULT,
    TOOLS,
    assistant,
    bundled_chat,
    bundled_tokenizer,
    declared,
    user,
)

SYSTEM = {"role": "system", "content": "Be brief."}
THOUGHTS = ("Ponder.", "Look it up.", "Got it.")
OPENER, CLOSER = r"<think>|<\|channel>thought", r"</think>|<channel\|>"
HANDOVERS = {
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|call|>"],
    "gemma": ["<|tool_response>"],
}


def several_turns(call, answer):
    start = [SYSTEM, user("Hello?"), assistant("Hi there."), user("How high?")]
    end = [user("Well?"), assistant("<think>Ponder.</think>Yes.")]
    return {"messages": [*start, call, RESULT, answer, *end], "tools": TOOLS}


CONVERSATIONS = {
    "User and assistant text only": {
        "messages": [user("Hello?"), assistant("Hi there."), user("Well?"), assistant("Yes.")]
    },
    "A reply with `<think>` reasoning in its `content`": {
        "messages": [user("Hello?"), assistant("<think>Ponder.</think>Hi there.")]
    },
    "A reply with a `reasoning_content` field": {
        "messages": [user("Hello?"), assistant("Hi there.", reasoning_content="Ponder.")]
    },
    "A tool call and its result": {
        "messages": [user("How high?"), assistant("", tool_calls=[CALL]), RESULT, assistant("Four.")],
        "tools": TOOLS,
    },
    "Several turns with a tool call, and `<think>` reasoning in `content`": several_turns(
        assistant("", tool_calls=[CALL]), assistant("<think>Got it.</think>Four.")
    ),
    "Several turns with a tool call, and `reasoning_content` fields": several_turns(
        assistant("", reasoning_content="Look it up.", tool_calls=[CALL]),
        assistant("Four.", reasoning_content="Got it."),
    ),
}


@lru_cache(1)
def needs_parts(tokenizer):
    """Whether this is a vision model's template that shows a message's content only if it is a list."""
    try:
        return "Hello?" not in tokenizer.apply_chat_template([user("Hello?")], tokenize=False)
    except Exception:
        return True


def applied(tokenizer, messages, tools, generate):
    """Render with transformers. Return None if the template rejects both forms of a call's arguments."""
    if needs_parts(tokenizer):
        messages = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
    as_text = CALL | {"function": CALL["function"] | {"arguments": json.dumps(CALL["function"]["arguments"])}}
    for call in (CALL, as_text):
        turns = [turn | {"tool_calls": [call]} if "tool_calls" in turn else turn for turn in messages]
        try:
            return tokenizer.apply_chat_template(turns, tools, tokenize=False, add_generation_prompt=generate)
        except Exception:
            continue
    return None


def words(turn):
    """Return the texts in a message, in the order in which a template writes them."""
    texts = [turn.get("reasoning_content"), *re.split("</?think>", turn["content"])]
    return [*filter(None, texts), *["tide", "port", "Brest"] * ("tool_calls" in turn)]


def shows(prompt, history):
    """Return whether the text has the messages. The system message may be dropped after a tool result."""
    roles = ("user", "tool") if history[-1]["role"] == "tool" else ("user", "tool", "system")
    return all(turn["content"] in prompt for turn in history if turn["role"] in roles)


def skeleton(text):
    """Strip reasoning and its tags, in which a generation prompt may differ from a finished turn."""
    return re.sub("|".join([OPENER, CLOSER, *map(re.escape, THOUGHTS), r"\s"]), "", text)


def spans(tokenizer, example):
    """Give each supervised span's preceding text, and the span's own text."""
    for sequence in example.sequences:
        mask = [True] * len(sequence.response) if sequence.loss_mask is None else sequence.loss_mask
        start = sequence.prompt_length
        for supervised, run in groupby(mask):
            end = start + len(list(run))
            if supervised:
                yield tokenizer.decode(sequence.tokens[:start]), tokenizer.decode(sequence.tokens[start:end])
            start = end


def judge(name, tokenizer, row, example, stop_ids):
    messages, tools = row["messages"], row.get("tools")
    stops = [*declared(name), *(stop for family in HANDOVERS if family in name for stop in HANDOVERS[family])]
    replies = [number for number, turn in enumerate(messages) if turn["role"] == "assistant"]
    for number, (prompt, target) in zip(replies, spans(tokenizer, example), strict=True):
        turn, asked = messages[number], messages[number - 1]["content"]
        assert prompt == applied(tokenizer, messages[:number], tools, True)
        assert shows(prompt, messages[:number])
        assert not tools or "The sea" in prompt
        assert re.search(".*".join(map(re.escape, words(turn))), target, re.DOTALL)

        # Generation would stop at the end and not before.
        (stop,) = re.findall("|".join(map(re.escape, stops)), target)
        assert target.endswith(stop) and tokenizer.convert_tokens_to_ids(stop) in stop_ids

        # The reasoning is opened once at most, is closed, and is all that its block holds.
        whole = prompt.rpartition(asked)[2] + target
        for opener, closer in zip(OPENER.split("|", 1), CLOSER.split("|", 1)):
            openers, closers = len(re.findall(opener, whole)), len(re.findall(closer, whole))
            assert openers <= closers <= 1
            if block := re.search(f"{opener}(.*){closer}", whole, re.DOTALL):
                assert not skeleton(block[1])

        # All else is the template's own text for the turn.
        finished = applied(tokenizer, messages[: number + 1], tools, False).rpartition(asked)[2]
        if "glm" in name:
            finished += "<|observation|>" if "tool_calls" in turn else "<|user|>"
        assert skeleton(finished).startswith(skeleton(whole))


def cannot_hold(tokenizer, row):
    """Whether the template fails on the row, loses some of it, or forbids its reasoning."""
    messages, tools = row["messages"], row.get("tools")
    knows_tags = re.search(f"{OPENER}|{CLOSER}", tokenizer.chat_template)
    for number, turn in enumerate(messages):
        if turn["role"] != "assistant":
            continue
        prompt = applied(tokenizer, messages[:number], tools, True)
        finished = applied(tokenizer, messages[: number + 1], tools, False)
        if not (prompt and finished) or (tools and "The sea" not in prompt):
            return True
        if not shows(prompt, messages[:number]):
            return True
        if any(word not in finished for word in words(turn) if not (knows_tags and word in THOUGHTS)):
            return True
        reasons = "reasoning_content" in turn or ("<think>" in turn["content"] and "think>" in prompt[-12:])
        if reasons and re.search(rf"({CLOSER})\s*$", prompt):
            return True
    return False


def verdicts(name, load):
    tokenizer, chat = bundled_tokenizer(name), None
    for title, row in CONVERSATIONS.items():
        try:
            chat = chat or bundled_chat(name, tokenizer)
            example = load([row], chat=chat, max_length=99_999).train[0]
        except UserError as error:
            is_fair = name in str(error) and cannot_hold(tokenizer, row)
            yield title, "refused" if is_fair else f"{name} is wrongly refused: {error}"
            continue
        try:
            judge(name, tokenizer, row, example, chat.stop_ids)
            yield title, "right"
        except (AssertionError, ValueError) as error:
            yield title, f"{name} is wrong: {error}"


def test_every_bundled_template_gives_the_right_loss_mask_or_an_error_as_the_docs_count(load, monkeypatch):
    monkeypatch.setattr("jinja2.compiler.Optimizer", lambda _: None)  # folding constants only costs time here
    counts = Counter(verdict for name in NAMES for verdict in verdicts(name, load))
    assert not [verdict for verdict in counts if verdict[1] not in ("right", "refused")]
    docs = (Path(__file__).parents[2] / "docs/reference/chat-templates.md").read_text()
    table = [
        f"| {title} | {counts[title, 'right']} | {counts[title, 'refused']} |" for title in CONVERSATIONS
    ]
    assert f"the {len(NAMES)} templates" in docs
    assert [line for line in table if line not in docs] == []

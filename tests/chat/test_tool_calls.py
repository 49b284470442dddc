"""Reading tool calls from whatever a model wrote."""

import json
import random
import re

import pytest

from padless.chat.tool_calls import MALFORMED, NOT_JSON, ONE_CALL, UNCLOSED
from padless.chat.transcript import TranscriptFactory
from padless.config import DataConfig
from padless.errors import UserError
from tests.chat.episodes import (
    ARGUMENTS,
    FAMILIES,
    TOOLS,
    WRITES,
    EpisodeDriver,
    answer_of,
    call_of,
    chat_of,
    transcripts_of,
)
from tests.chat.helpers import chat_with


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def with_arguments(arguments):
    return hermes(f'{{"name": "tide", "arguments": {arguments}}}')


@pytest.mark.parametrize(
    ("family", "written", "error"),
    [
        ("qwen2_5", hermes("[1]"), MALFORMED),
        ("qwen2_5", hermes("{'name': 'tide'}"), NOT_JSON),
        ("qwen2_5", hermes('{"name": 1, "arguments": {}}'), MALFORMED),
        ("qwen2_5", hermes('{"name": "tide", "parameters": {"port": "Brest"}}'), MALFORMED),
        ("qwen2_5", with_arguments("[1]"), MALFORMED),
        ("qwen2_5", with_arguments('{"days": NaN}'), MALFORMED),
        ("qwen2_5", with_arguments('{"port": "\\ud800"}'), MALFORMED),
        ("qwen2_5", with_arguments('{"hours": ' + "[" * 400 + "]" * 400 + "}"), MALFORMED),
        ("qwen2_5", with_arguments("{}").removesuffix("</tool_call>"), UNCLOSED),
        ("qwen3_5_think", hermes("<function=tide>\n<parameter=port>\nBrest\n</function>"), MALFORMED),
        ("qwen3_5_think", hermes("<parameter=port>\nBrest\n</parameter>\n</function>"), MALFORMED),
        ("qwen3_5_think", hermes('{"name": "tide", "arguments": {}}'), UNCLOSED),
        ("llama3_1", '{"name": "tide", "parameters": {"port"', NOT_JSON),
        ("llama3_1", '{"name": "tide", "arguments": {}}', MALFORMED),
        ("llama3_1", "; ".join([WRITES["llama3_1"][1]] * 2), ONE_CALL),
        ("glm4moe", "<tool_call>tide\n<arg_key>port</arg_key>\n</tool_call>", MALFORMED),
        ("glm4moe", "<tool_call></tool_call>", MALFORMED),
        ("gptoss", " to=functions.tide<|channel|>commentary json<|message|>{", NOT_JSON),
        ("chatml_tools", "<call>tide 1+2</call>", NOT_JSON),
    ],
    ids=lambda value: value[:30],
)
def test_a_malformed_tool_call_gives_an_error_that_appears_in_the_next_prompt(family, written, error):
    episode = EpisodeDriver(transcripts_of(family))
    reply = episode.reply(WRITES[family][0] + written + WRITES[family][2])
    assert (reply.text, [call.error for call in reply.calls]) == ("", [error])
    episode.observe()
    assert error in episode.added()
    assert json.dumps(written.strip())[1:-1] in json.dumps(episode.transcript.messages[1])


def test_a_malformed_tool_call_leaves_the_replys_other_calls_and_text_intact():
    episode, good = EpisodeDriver(transcripts_of("qwen3")), WRITES["qwen3"][1]
    calls = good + hermes("{") + hermes('{"name": "now"}')
    reply = episode.reply(f"<think>{good}</think>One {calls}two<|im_end|>")
    assert reply.text == "One two"
    assert [(call.arguments, call.error) for call in reply.calls] == [
        (ARGUMENTS, None),
        ({}, NOT_JSON),
        ({}, None),
    ]
    assert len({call.id for call in reply.calls}) == 3


@pytest.mark.parametrize(
    ("family", "written", "text", "calls"),
    [
        ("llama3_1", '{"name": "Brest", "tide": 4}<|eot_id|>', '{"name": "Brest", "tide": 4}', 0),
        ("qwen3_5_think", "Still thinking<|im_end|>", "", 0),
        ("qwen2_5", "<think>Hmm</think> High.<|im_end|>", "<think>Hmm</think> High.", 0),
        ("gptoss", "<|channel|>final<|message|>Sail to=Brest<|return|>", "Sail to=Brest", 0),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hmm<|end|><|start|>assistant<|channel|>commentary<|message|>Wait"
            "<|end|><|start|>assistant<|channel|>commentary to=functions.tide <|constrain|>json"
            "<|message|>{}<|call|>",
            "Wait",
            1,
        ),
    ],
)
def test_text_reasoning_and_calls_are_told_apart(family, written, text, calls):
    episode = EpisodeDriver(transcripts_of(family))
    reply = episode.reply(written)
    assert (reply.text, [(call.name, call.error) for call in reply.calls]) == (text, [("tide", None)] * calls)
    episode.observe()
    assert episode.prompt()[-8:] == episode.oracle()[-8:]


def test_a_tool_call_is_parsed_when_its_closing_tag_is_a_stop_string():
    episode = EpisodeDriver(transcripts_of("qwen2_5", stop=("</tool_call>",)))
    assert episode.reply(WRITES["qwen2_5"][1]).calls[0].arguments == ARGUMENTS
    episode.observe()
    assert episode.added() and episode.prompt() == episode.oracle()


@pytest.mark.parametrize("family", FAMILIES)
def test_without_tools_tool_call_syntax_stays_plain_text(family):
    reply = EpisodeDriver(transcripts_of(family, False)).reply(call_of(family))
    assert not reply.calls
    assert reply.text.endswith(WRITES[family][1].strip())
    assert "Hmm" not in reply.text


def test_the_templates_tags_around_an_answer_are_stripped_from_the_reply_text():
    episode = EpisodeDriver(transcripts_of("cohere2", False))
    assert episode.reply("High.<|END_RESPONSE|><|END_OF_TURN_TOKEN|>").text == "High."
    episode.observe()
    assert episode.added() and episode.prompt() == episode.oracle()


@pytest.mark.parametrize("tools", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_next_prompt_can_be_built_after_any_garbage_reply(family, tools):
    rng, transcripts = random.Random(0), transcripts_of(family, tools)
    chat, good = transcripts.chat, [call_of(family), answer_of(family)]
    parts = re.findall(r"<[^<>]*>|\w+|.", "".join(good), re.DOTALL) + list(chat.tokenizer.get_added_vocab())
    for _ in range(8):
        episode = EpisodeDriver(transcripts)
        for _ in range(4):
            written = re.findall(
                r"<[^<>]*>|\w+|.", "".join(rng.choices(good, k=rng.randint(0, 2))), re.DOTALL
            )
            for _ in range(rng.randint(0, 4)):
                place = rng.randint(0, len(written))
                written[place : place + rng.randint(0, 3)] = rng.choices(parts, k=rng.randint(0, 3))
            ids = episode.ids("".join(written)) + rng.choices(range(256), k=rng.randint(0, 1))
            ids = [token for token in ids if token not in chat.stop_ids] + [rng.choice(sorted(chat.stop_ids))]
            reply = episode.reply(ids)
            assert all(call.error or isinstance(call.arguments, dict) for call in reply.calls)
            episode.observe("Padless goes on")
            said = episode.transcript.messages[-1]["content"]
            assert said in chat.decode(episode.prompt())[-len(said) - 80 :]
        json.dumps(episode.transcript.messages, allow_nan=False, ensure_ascii=False).encode()


# Calls in a form that no built-in response template reads, and at most one a turn.
OTHER_FORM = (
    "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in (m.tool_calls or [])[:1] %}[run {{ call.function | tojson }} run]{% endfor %}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
RUN = '[run {"name": "tide", "arguments": {}} run]'


def response_template(opener):
    calls = {"open": opener, "close": "run]", "content": "json", "repeats": True}
    return {"start_anchor": "<|start|>assistant\n", "fields": {"content": {}, "tool_calls": calls}}


def test_response_template_precedence_is_user_then_tokenizer_then_built_in(tmp_path):
    chat, path = chat_with(OTHER_FORM), tmp_path / "calls.json"

    def errors(written, named=None):
        episode = EpisodeDriver(TranscriptFactory(chat, DataConfig(), TOOLS, named, []))
        return [call.error for call in episode.reply(written + "<|end|>").calls]

    with pytest.raises(UserError, match=r"no built-in response template.*env.response_template"):
        errors(RUN)
    chat.tokenizer.response_template = response_template("[run")
    assert errors(RUN) == [None]
    assert errors(RUN * 2) == [ONE_CALL]
    assert errors(RUN.replace("[run", "[do")) == []
    path.write_text(json.dumps(response_template(["[run", "[do"])))
    assert errors(RUN.replace("[run", "[do"), str(path)) == [None]


@pytest.mark.parametrize(
    ("named", "content", "message"),
    [
        ("glm", "", "cannot read a tool call as the chat template writes it"),
        ("hermez", "", "must be one of hermes"),
        (None, "{", "or a JSON file"),
        (None, "null", "must hold a JSON object"),
        (None, '{"fields": {}}', "is not valid"),
        (None, '{"start_anchor": "a", "fields": {"content": {}}}', "cannot read a tool call"),
    ],
)
def test_a_response_template_that_cannot_work_is_refused(tmp_path, named, content, message):
    (tmp_path / "calls.json").write_text(content)
    with pytest.raises(UserError, match=message):
        TranscriptFactory(chat_of("qwen2_5"), DataConfig(), TOOLS, named or str(tmp_path / "calls.json"), [])

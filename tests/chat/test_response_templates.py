"""Response templates parse every tool call that a chat template writes, with the same arguments."""

import json
import re
from functools import cache

import pytest
from trl.chat_template_utils import add_response_schema, gemma4_template, lfm2_2_5_template, olmo3_template

from padless.chat.tool_calls import MALFORMED, NOT_JSON, UNCLOSED
from padless.chat.transcript import TranscriptFactory
from padless.config import DataConfig
from tests.chat.bundled import assistant, bundled_chat, user
from tests.chat.episodes import TOOLS, EpisodeDriver

FAMILIES = [
    *("qwen2_5", "qwen3", "qwen3_5_nothink", "llama3_1", "glm4moe", "gptoss"),
    *("gemma4_v5", "lfm2_2_5_v4", "olmo3_instruct"),
]
WITHOUT_OWN = ["mistral_nemo", "mistral_medium_3_5"]  # TRL has no response template for these
TEXTS = [" a\n b\n", "it's", 'a "b"', "a\\nb", "é😀", "f(a), g(b)", "007", ""]


@cache
def transcripts_of(name, own=False):
    chat = bundled_chat(name)
    if own:
        add_response_schema(chat.tokenizer)
    return TranscriptFactory(chat, DataConfig(), TOOLS, None, [])


def written(chat, *arguments, content=""):
    """A reply as `apply_chat_template` writes it, up to its terminator."""
    calls = [
        {"id": f"call0000{number}", "type": "function", "function": {"name": "tide", "arguments": each}}
        for number, each in enumerate(arguments)
    ]
    turn = assistant(content, tool_calls=calls) if calls else assistant(content)
    prompt, whole = (
        chat.tokenizer.apply_chat_template(
            turns, tools=TOOLS, tokenize=False, add_generation_prompt=not turns[1:]
        )
        for turns in ([user("Tide?")], [user("Tide?"), turn])
    )
    assert whole.startswith(prompt)
    reply = whole.removeprefix(prompt).rstrip()
    return reply if reply.endswith(tuple(chat.terminators)) else reply + chat.end_of_call


def arguments_read(transcripts, reply):
    return [call.error or call.arguments for call in EpisodeDriver(transcripts).reply(reply).calls]


@pytest.mark.parametrize(
    ("name", "own"),
    [*((name, False) for name in FAMILIES + WITHOUT_OWN), *((name, True) for name in FAMILIES)],
)
def test_a_string_argument_is_parsed_verbatim_even_if_it_contains_tool_call_tags(name, own):
    transcripts = transcripts_of(name, own)
    chat, count = transcripts.chat, 1 if name in ("llama3_1", "gptoss") else 2
    call = written(chat, {"port": "Brest", "days": 1})
    call = (
        re.sub("|".join(map(re.escape, [*chat.terminators, '<|"|>'])), "", call).split("</think>")[-1].strip()
    )
    tags = sorted(
        {*re.findall(r"<[^<>]+>|\[[A-Z_]+\]", call), "<think>", "</think>", "<channel|>", "[/THINK]"}
    )
    for text in [*TEXTS, *tags, *(f"a {tag} b" for tag in tags), f"See\n{call}\nand\n{call}"]:
        arguments = [{"port": text, "days": 2, "exact": True, "hours": [1, 2]}] * count
        episode = EpisodeDriver(transcripts)
        reply = episode.reply(written(chat, *arguments))
        assert ([call.error or call.arguments for call in reply.calls], reply.text) == (arguments, ""), text
    episode.observe()
    answer = episode.reply("So, f(x)\ng(y)" + chat.end_of_turn)
    assert not answer.calls and (answer.text == "So, f(x)\ng(y)" or name == "gptoss")


def test_a_closing_think_tag_inside_a_tool_argument_is_not_taken_as_the_end_of_reasoning():
    transcripts, arguments = transcripts_of("qwen3"), {"port": "</think>"}
    call = written(transcripts.chat, arguments).split("</think>", 1)[1].lstrip()
    assert arguments_read(transcripts, call) == [arguments]
    episode = EpisodeDriver(transcripts)
    assert episode.reply(f"I will use <tool_call></think>{call}").calls[0].arguments == arguments
    assert episode.transcript.messages[-1]["reasoning_content"] == "I will use <tool_call>"


def qwen(*parts):
    return "<tool_call>\n<function=tide>\n" + "\n".join(parts)


PORT, DAYS, END = "<parameter=port>\nBrest", "<parameter=days>\n2\n</parameter>", "</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        ("qwen3_5_nothink", qwen(PORT, DAYS, END), [MALFORMED]),
        ("qwen3_5_nothink", qwen(PORT, END, qwen(DAYS, END)), [MALFORMED, {"days": 2}]),
        ("qwen3_5_nothink", qwen(DAYS, qwen(DAYS, END)), [MALFORMED]),
        ("olmo3_instruct", "<function_calls>tide(port=now())</function_calls>", [MALFORMED]),
        ("olmo3_instruct", '<function_calls>tide("Brest")</function_calls>', [NOT_JSON]),
        ("olmo3_instruct", '<function_calls>tide(port="Brest")', [UNCLOSED]),
        (
            "olmo3_instruct",
            "<function_calls>a-b(from=None, to='''a'b''')</function_calls>",
            [{"from": None, "to": "a'b"}],
        ),
        (
            "mistral_medium_3_5",
            '[TOOL_CALLS]tide[ARGS]{[TOOL_CALLS]tide[ARGS]{"days": "2"}',
            [NOT_JSON, {"days": 2}],
        ),
        ("mistral_medium_3_5", "[THINK][TOOL_CALLS]tide[ARGS]{}[/THINK]High.", []),
        ("gemma4_v5", "<|tool_call>call:tide{port:Brest}<tool_call|>", [NOT_JSON]),
    ],
)
def test_a_malformed_tool_call_is_never_parsed_as_a_different_valid_call(name, reply, expected):
    transcripts = transcripts_of(name)
    assert arguments_read(transcripts, reply + transcripts.chat.end_of_call) == expected


def named(name, template, folder):
    (path := folder / "calls.json").write_text(json.dumps(template))
    return TranscriptFactory(bundled_chat(name), DataConfig(), TOOLS, str(path), [])


@pytest.mark.parametrize(
    ("name", "template"), [("lfm2_2_5", lfm2_2_5_template), ("olmo3_instruct", olmo3_template)]
)
def test_a_users_response_template_may_have_chained_calls_and_comma_separated_arguments(
    name, template, tmp_path
):
    transcripts, arguments = named(name, template, tmp_path), [{"port": "Brest", "days": 2}, {"port": "Hull"}]
    assert arguments_read(transcripts, written(transcripts.chat, *arguments)) == arguments


def test_a_tool_call_is_not_parsed_again_if_no_assistant_header_follows_its_result(tmp_path):
    template = {"start_anchor": "<|turn>model\n", "fields": gemma4_template["fields"]}
    episode = EpisodeDriver(named("gemma4_v5", template, tmp_path))
    assert len(episode.reply(written(episode.chat, {"port": "Brest"})).calls) == 1
    episode.observe()
    reply = episode.reply("High.<turn|>")
    assert (reply.text, reply.calls) == ("High.", ())

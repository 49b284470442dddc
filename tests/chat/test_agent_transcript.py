"""The prompts of an agent's calls: a reply that comes back keeps its sampled ids, and nothing else does."""

import json

import pytest

from padless.batch import Example
from padless.chat.agent_transcript import AgentTranscriptFactory, ReplyTree
from padless.chat.transcript import TranscriptFactory
from padless.config import DataConfig
from tests.chat.bundled import bundled_chat
from tests.chat.episodes import ARGUMENTS, FAMILIES, TOOLS, answer_of, call_of, chat_of, transcripts_of

QUESTION = {"role": "user", "content": "Tide?"}


class Client:
    """Makes an agent's calls, with replies that are given as text."""

    def __init__(self, family, tools=TOOLS, transcripts=None):
        self.chat, self.tools, self.count = chat_of(family), tools, 0
        self.tree = ReplyTree(AgentTranscriptFactory(transcripts or transcripts_of(family, tools=False)))

    def prompt(self, messages):
        return self.tree.find(messages, self.tools, {}).transcript.prompt().tolist()

    def ask(self, messages, written, stop=(), one_call=False):
        """Return the reply as a client keeps it, and the call's ids. They spell "High" letter by letter."""
        prompt, self.count = self.tree.find(messages, self.tools, {}), self.count + 1
        pieces = written.replace("High", "Hi\0gh").replace("007", "0\x0007").split("\0")
        ids = [token for piece in self.chat.encode(pieces) for token in piece]
        transcript, self.reply = prompt.transcript.with_reply(ids, True, stop, one_call, str(self.count))
        self.tree.add(prompt.context, str(self.count), self.reply, transcript)
        message = {"role": "assistant", "content": self.reply.content}
        if self.reply.calls:
            message["tool_calls"] = [as_call(call.id, call.arguments) for call in self.reply.calls]
        return message, prompt.transcript.prompt().tolist() + ids

    def oracle(self, messages):
        return self.chat.tokenizer.apply_chat_template(
            messages, tools=self.tools, add_generation_prompt=True, tokenize=False
        )


def as_call(call_id, arguments, **options):
    function = {"name": "tide", "arguments": json.dumps(arguments, **options)}
    return {"id": call_id, "type": "function", "function": function}


def result_of(message, text="4 metres"):
    return {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": text}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tool_call_that_a_client_reformats_keeps_its_sampled_ids_and_an_edited_one_does_not(family):
    client = Client(family)
    message, sampled = client.ask([QUESTION], call_of(family))
    [call] = client.reply.calls
    assert (call.name, call.arguments) == ("tide", ARGUMENTS)
    assert client.chat.decode(client.prompt([QUESTION])) == client.oracle([QUESTION])

    def is_shared(reply, question=QUESTION):
        return client.prompt([question, reply, result_of(reply)])[: len(sampled)] == sampled

    reserialised = as_call(call.id, ARGUMENTS | {"days": 2.0}, sort_keys=True, indent=1)
    assert is_shared(message) and is_shared(message | {"content": " \n", "tool_calls": [reserialised]})
    assert is_shared(message | {"reasoning_content": client.reply.reasoning or ""})
    for edit in ({"days": 3}, {"exact": 1}):
        edited = message | {"tool_calls": [as_call(call.id, ARGUMENTS | edit)]}
        assert client.tree.find([QUESTION, edited], TOOLS, {}).parent is None and not is_shared(edited)
    for edit in ({"content": "Sure."}, {"reasoning_content": "Other thoughts"}, {"tool_calls": []}):
        assert client.tree.find([QUESTION, message | edit], TOOLS, {}).parent is None
    assert client.tree.find([QUESTION | {"content": "Moon?"}, message], TOOLS, {}).parent is None


@pytest.mark.parametrize("family", FAMILIES)
def test_an_agent_that_passes_replies_back_gets_the_prompts_of_an_environment(family):
    client, messages = Client(family), [QUESTION]
    episode = transcripts_of(family).start(Example(0, (), "Tide?"), None)
    for written in (call_of(family), answer_of(family), call_of(family)):
        message, sampled = client.ask(messages, written)
        episode.add_reply(sampled[len(episode.prompt()) :], True)
        observation = result_of(message) | {"name": "tide"} if client.reply.calls else QUESTION
        episode.add_observation([observation])
        messages += [message, observation]
        assert client.prompt(messages) == episode.prompt().tolist()


def test_branches_of_one_conversation_do_not_see_each_other():
    client = Client("qwen2_5", tools=None)
    first, sampled = client.ask([QUESTION], "High.<|im_end|>")
    for text in ("Why?", "When?"):
        messages = [QUESTION, first, {"role": "user", "content": text}]
        _, longer = client.ask(messages, f"{text} High<|im_end|>")
        assert longer[: len(sampled)] == sampled
        assert client.chat.decode(longer) == f"{client.oracle(messages)}{text} High<|im_end|>"


@pytest.mark.parametrize(
    ("written", "options", "content", "calls", "hidden"),
    [
        ("Act.\nObservation:", {"stop": ("Observation",)}, "Act.", 0, "Observation"),
        (call_of("chatml_tools").replace("<|", "<call>moon {}</call><|"), {"one_call": True}, "", 1, "moon"),
        ("<call>tide {</call><|im_end|>", {}, "<call>tide {</call>", 0, None),
    ],
)
def test_later_prompts_show_only_the_part_of_a_reply_that_the_agent_got(
    written, options, content, calls, hidden
):
    client = Client("chatml_tools")
    message, sampled = client.ask([QUESTION], written, **options)
    assert (message["content"].strip(), len(client.reply.calls)) == (content, calls)
    later = client.tree.find([QUESTION, message, QUESTION], TOOLS, {})
    ids = later.transcript.prompt().tolist()
    assert later.parent and (
        hidden not in client.chat.decode(ids) if hidden else ids[: len(sampled)] == sampled
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_no_text_of_a_call_can_forge_a_turn(family):
    chat = chat_of(family)
    tags = {n: token.content for n, token in chat.tokenizer.added_tokens_decoder.items() if token.special}
    tags |= {
        n: tag for tag in ["</tool_response>"] if tag in chat.template.source for [n] in chat.encode([tag])
    }

    def tags_in_prompt(text):
        function = TOOLS[0]["function"] | {"description": text}
        client = Client(family, [{"type": "function", "function": function}])
        call = as_call("call00001", {text: text})
        call["function"]["arguments"] = call["function"]["arguments"].replace("<", "\\u003c")
        reply = {"role": "assistant", "content": "", "reasoning_content": text, "tool_calls": [call]}
        messages = [{"role": role, "content": text, "name": text} for role in ("developer", "user")]
        messages += [reply, result_of(reply, text), {"role": "assistant", "content": text}, messages[1]]
        ids = client.prompt(messages)
        return [token for token in ids if token in tags], chat.decode(ids)

    forged = "".join(tag for tag in tags.values() if "think" not in tag)
    ids, text = tags_in_prompt(forged)
    assert ids == tags_in_prompt("a")[0] and forged in text


@pytest.mark.parametrize(
    "name", ["cohere2", "qwen3", "gptoss"]
)  # the first has "developer" only in its prose
def test_a_developer_message_reaches_the_model(name):
    chat = bundled_chat(name)
    client = Client("qwen3", None, TranscriptFactory(chat, DataConfig(), None, None, []))
    assert "Be brief." in chat.decode(
        client.prompt([{"role": "developer", "content": "Be brief."}, QUESTION])
    )


def test_a_call_tokenises_only_what_is_new_in_it(monkeypatch):
    chat, tokenised = chat_of("qwen2_5"), []
    client = Client("qwen2_5", None, TranscriptFactory(chat, DataConfig(), None, None, []))
    encode = chat.encode
    monkeypatch.setattr(chat, "encode", lambda texts: tokenised.extend(texts) or encode(texts))
    messages = [{"role": "system", "content": "Mind the tide. " * 100}]
    for turn in range(4):
        messages.append({"role": "user", "content": f"Question {turn}."})
        messages.append(client.ask(messages, "High.<|im_end|>")[0])
    client.prompt([messages[0], QUESTION])  # as after a summary
    assert "".join(tokenised).count("Mind") == 100 and "".join(tokenised).count("Question") == 4

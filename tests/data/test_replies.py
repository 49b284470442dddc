"""An RL recipe gets a row's reply with the tokens and the loss mask that SFT gives it."""

from dataclasses import replace

import pytest

from padless.batch import Batch
from padless.config import EnvConfig, RunConfig
from padless.data.replies import ReplyTokeniser
from padless.errors import UserError
from tests.chat.bundled import CALL, RESULT, TOOLS, assistant, bundled_chat, user

REPLIES = [
    "<think>\nHm.\n</think>\n\nHigh <|im_end|> tide.",
    1.5,
    [assistant("", tool_calls=[CALL]), RESULT, assistant("It is 4 metres.")],
]


def tokeniser(chat, max_length=2000, say=print, **config):
    return ReplyTokeniser(RunConfig(**config).data_sources, chat, max_length, say)


@pytest.mark.parametrize("template", ["qwen3", "qwen2_5"])
def test_a_reply_has_the_tokens_and_mask_of_sft(template, load):
    chat, keys = bundled_chat(template), {"system_prompt": "Be brief.", "max_length": 2000}
    rows = [{"prompt": [user("The tide?")], "tools": TOOLS, "completion": reply} for reply in REPLIES]
    rows.append({"prompt": [user("The tide?"), assistant("It is")], "tools": None, "completion": " high."})
    expected = Batch.of_examples(load(rows, chat=chat, **keys).train)
    for row in rows:
        row["ideal"] = row.pop("completion")
    actual = tokeniser(chat).batch(load(rows, "prompts", chat=chat, **keys).train, "ideal")
    assert [s.tokens.tolist() for s in actual.sequences] == [s.tokens.tolist() for s in expected.sequences]
    assert actual.loss_mask.equal(expected.loss_mask)
    assert len(actual) > len(rows) or not actual.loss_mask.equal(actual.response_mask), "no result is trained"
    assert {sequence.temperature for sequence in actual.sequences} == {1}


def test_empty_and_overlong_replies_are_left_out_in_sight_and_mistakes_are_explained(load, chat):
    rows = [{"prompt": "Why?", "answer": answer} for answer in (None, " ", "So.", "no " * 99, None)]
    examples, said = list(load(rows, "prompts").train), []
    assert tokeniser(chat, 60, said.append).batch(examples, "answer").groups == (2,)
    assert len(said) == 2 and "with no reply" in said[0] and "max_length of 60" in said[1]
    with pytest.raises(UserError, match=r"Cannot train on solution in example 0\. .* it has: answer"):
        tokeniser(chat).batch(examples, "solution")
    with pytest.raises(UserError, match="disagree"):
        tokeniser(chat).batch([replace(examples[2], prompt="How?")], "answer")
    with pytest.raises(UserError, match="written by an environment"):
        tokeniser(chat, env=EnvConfig("text")).batch(examples, "answer")

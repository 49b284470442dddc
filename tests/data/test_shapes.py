"""Rows with different sets of columns give the same sequences."""

import pytest

from padless.errors import UserError
from tests.chat.helpers import prompt_text, targets, turns

HISTORY = "\n\nHuman: q1\n\nAssistant: a1\n\nHuman: q2\n\nAssistant:"


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Do\n\nthis", "answer": "Done"},
        {"prompt": "Do\n\nthis", "completion": "Done", "answer": "other"},
        {"prompt": "Do\n\nthis", "completion": "Done<|end|>\n"},
        {"prompt": turns("Do\n\nthis"), "completion": turns("", "Done")[1:]},
        {"instruction": "Do", "input": "this", "output": "Done"},
        {"instruction": "Do\n\nthis", "input": "", "output": "Done"},
        {"messages": turns("Do\n\nthis", "Done", "Thanks")},
        {"messages": turns([{"type": "text", "text": "Do\n\nthis"}], "Done")},
        {"conversations": [{"from": "human", "value": "Do\n\nthis"}, {"from": "gpt", "value": "Done"}]},
        {"prompt": "Do\n\nthis", "chosen": "Done", "rejected": "No"},
    ],
)
def test_every_sft_column_format_gives_the_same_tokens(load, chat, row):
    (sequence,) = load([row]).train[0].sequences
    assert prompt_text(chat, sequence) == "<|start|>user\nDo\n\nthis<|end|>\n<|start|>assistant\n"
    assert targets(chat, sequence) == ["Done<|end|>"]
    assert sequence.loss_mask is None


PAIRS = [
    {"prompt": turns("q1", "a1", "q2"), "chosen": "yes indeed", "rejected": "yes no"},
    {"chosen": turns("q1", "a1", "q2", "yes indeed"), "rejected": turns("q1", "a1", "q2", "yes no")},
    {
        "prompt": "q2",
        "chosen": turns("q1", "a1", "q2", "yes indeed"),
        "rejected": turns("q1", "a1", "q2", "yes no"),
    },
    {"chosen": HISTORY + " yes indeed", "rejected": HISTORY + " yes no"},
]


@pytest.mark.parametrize("row", PAIRS)
def test_every_preference_column_format_gives_chosen_and_rejected_the_same_prompt(load, chat, row):
    train = load([row], "pairs").train
    chosen, rejected = train[0].sequences
    prompt = chat.render(turns("q1", "a1", "q2"), generate=True)
    assert prompt_text(chat, chosen) == prompt_text(chat, rejected) == prompt
    assert targets(chat, chosen) + targets(chat, rejected) == ["yes indeed<|end|>", "yes no<|end|>"]
    assert train.lengths.tolist() == [len(chosen.tokens)]


@pytest.mark.parametrize("row", [*PAIRS, {"messages": turns("q1", "a1", "q2", "yes indeed")}])
def test_sft_and_preference_rows_load_as_rl_prompts_with_the_last_reply_as_answer(load, chat, row):
    example = load([row], "prompts").train[0]
    assert (example.prompt, example.row["answer"]) == (turns("q1", "a1", "q2"), "yes indeed")
    assert chat.decode(example.sequences[0].tokens) == chat.render(example.prompt, generate=True)
    assert len(example.sequences[0].response) == 0


def test_hh_rlhf_pairs_may_diverge_before_their_last_turn_or_end_in_an_empty_reply(load, chat):
    rows = [{"chosen": HISTORY + " a\n\nAssistant: b", "rejected": HISTORY + " "}]
    sides = load(rows, "pairs").train[0].sequences
    assert [targets(chat, side) for side in sides] == [["a\n\nAssistant: b<|end|>"], ["<|end|>"]]


def test_the_common_prompt_of_plain_chosen_and_rejected_texts_ends_at_a_word_boundary(load, chat):
    sides = load([{"chosen": "The sky is blue", "rejected": "The sky is black"}], "pairs").train[0].sequences
    assert [prompt_text(chat, side) for side in sides] == ["The sky is"] * 2
    assert [targets(chat, side) for side in sides] == [[" blue<|end|>"], [" black<|end|>"]]


def test_plain_text_is_supervised_from_its_second_token(load, chat):
    (sequence,) = load([{"text": "The note"}]).train[0].sequences
    assert (chat.decode(sequence.tokens), sequence.prompt_length) == ("The note<|end|>", 1)


def test_configured_columns_override_the_default_names_and_are_reported(load):
    rows = [{"prompt": "no", "Task Text": "q", "gold": "a", "Level": 3}]
    data = load(rows, "prompts", columns={"prompt": "task_text", "answer": "gold"})
    assert data.train[0].prompt == "q"
    assert data.train[0].row == {"data_prompt": "no", "gold": "a", "answer": "a", "Level": 3, "level": 3}
    assert data.notes[0].endswith("1 rows; columns prompt=Task Text, answer=gold")
    with pytest.raises(UserError, match=r"data.columns.answer is silver, but the columns are: prompt, Task"):
        load(rows, "prompts", columns={"answer": "silver"})


def test_system_prompt_and_prompt_template(load, chat):
    rows = [{"prompt": "q {x}", "topic": "t"}, {"prompt": "r", "topic": "u", "system": "Own"}]
    first, second = load(
        rows, "prompts", system_prompt="Be brief", prompt_template=r"{topic}: {prompt} \b{}"
    ).train
    assert first.prompt == "q {x}"
    assert prompt_text(chat, first.sequences[0]).startswith(
        "<|start|>system\nBe brief<|end|>\n<|start|>user\nt: q {x} \\b{}<|end|>"
    )
    assert prompt_text(chat, second.sequences[0]).startswith("<|start|>system\nOwn<|end|>\n<|start|>user")


@pytest.mark.parametrize("row", [{"a": 1, "b": 2}, {"a": 1, "b": 2, "answer": 3}])
def test_a_prompt_template_can_stand_in_for_the_prompt_column(load, row):
    assert load([row], "prompts", prompt_template="{a} + {b}?").train[0].prompt == "1 + 2?"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("Solve", "must hold"),
        ("{prompt} {hint}", "has {hint}"),
        (r"{prompt} \boxed{answer}", "give away answer"),
    ],
)
def test_an_invalid_prompt_template_is_refused(load, template, message):
    with pytest.raises(UserError, match=message):
        load([{"prompt": "q", "answer": "a"}], "prompts", prompt_template=template)

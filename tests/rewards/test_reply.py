"""Extracting the final reply from a completion under real chat templates."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer

from padless.batch import Completion, Example, Sequence, Turn
from padless.config import RewardConfig
from padless.envs.run_context import RunContext
from padless.rewards.combined import load_rewards

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
HARMONY = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}"


class Template:
    def __init__(self, tokenizer, name):
        self.tokenizer, self.template = tokenizer, (TEMPLATES / f"{name}.jinja").read_text()
        self.decode = tokenizer.decode

    def render(self, messages, generate=False):
        return self.tokenizer.apply_chat_template(
            messages, chat_template=self.template, tokenize=False, add_generation_prompt=generate
        )


@pytest.fixture(scope="module")
def score(model_folder):
    tokenizer = AutoTokenizer.from_pretrained(model_folder)

    def score(reward, template, text, answer, asked="Where?", begun=""):
        chat = Template(tokenizer, template)
        tokens = np.array(tokenizer.encode(chat.render([{"role": "user", "content": asked}], True) + begun))
        example = Example(0, (Sequence(tokens, len(tokens)),), "Where?", {"answer": answer})
        rewards = load_rewards(RewardConfig({reward: 1.0}), context=RunContext(chat))
        return rewards([Completion(example, text, [], False)])[0].total

    return score


@pytest.mark.parametrize(
    ("template", "form"),
    [
        ("gptoss", "<|channel|>final<|message|>{1}"),
        ("gptoss", HARMONY),
        ("cohere2", "{1}<|END_RESPONSE|>"),
        ("gemma4_v5", "<|channel>thought\n{}\n<channel|>{}"),
        ("inkling", "<|content_text|>{1}<|end_message|>"),
        (
            "inkling",
            "<|content_thinking|>{}<|end_message|><|message_model|><|content_text|>{}<|end_message|>",
        ),
        ("laguna", "\n{1}\n</assistant>"),
        ("mistral_large_4", "[THINK]{}[/THINK]{}"),
        ("muse_glimmer", " to=self<|message|>{}<|eom|><|start|>assistant to=user<|message|>{}"),
        ("qwen3_5_think", "{}\n</think>\n\n{}"),
        ("qwen2_5", "<think>{}</think>{}"),
    ],
)
def test_rewards_read_the_reply_without_reasoning_or_template_markers(score, template, form):
    assert score("exact", template, form.format("Rome?", "Lima"), "Lima") == 1
    assert score("f1", template, form.format("Lima", "Rome"), "Lima") == 0


@pytest.mark.parametrize(
    ("template", "begun", "text", "expected"),
    [
        ("qwen3", "<think>Let me see. " + "Hm. " * 40, "Lima", 0),
        ("qwen3", "<think>Let me see.", " Rome?</think>Lima", 1),
        ("qwen3", "<think>Easy.</think>It is", " Lima", 1),
        ("qwen3", "", "Lima", 1),
        ("qwen3_5_think", "Let me see.", " Lima", 0),
        ("gptoss", "<|channel|>analysis<|message|>Let me see.", " Lima", 0),
    ],
)
def test_a_think_tag_opened_in_the_prompts_assistant_turn_makes_the_completion_reasoning(
    score, template, begun, text, expected
):
    assert score("exact", template, text, "Lima", "Where? Use <think> if need be.", begun) == expected


def test_the_math_reward_ignores_an_answer_inside_the_reasoning(score):
    assert score("math", "gptoss", HARMONY.format(r"maybe \boxed{18}", "It is 17."), "18") == 0
    assert score("math", "gptoss", HARMONY.format(r"maybe \boxed{18}", "It is 17."), "17") == 1


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("gptoss", "<|channel|>analysis<|message|>Lima"),
        ("inkling", "<|content_thinking|>Lima"),
        ("qwen3_5_think", "Lima"),
    ],
)
def test_unfinished_reasoning_gives_an_empty_reply(score, template, text):
    assert score("f1", template, text, "Lima") == 0


def test_only_the_last_turns_prompt_decides_whether_an_episodes_reply_starts_in_reasoning(model_folder):
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    rewards = load_rewards(RewardConfig({"exact": 1.0}), context=RunContext(Template(tokenizer, "qwen3")))
    closed, left_open = (Turn(np.array(tokenizer.encode(text)), []) for text in ("Where?", "Where? <think>"))
    example = Example(0, (Sequence(closed.prompt_ids, 1),), "Where?", {"answer": "Lima"})
    episodes = [(closed, left_open), (left_open, closed), ()]
    scores = rewards([Completion(example, "Lima", [], False, turns) for turns in episodes])
    assert [score.total for score in scores] == [0, 1, 1]

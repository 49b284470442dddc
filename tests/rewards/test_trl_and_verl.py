"""`reward.functions`: rewards written for TRL and for verl."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import AutoTokenizer

from padless.batch import Completion, Example, Sequence
from padless.chat.images import ChatImages
from padless.envs.run_context import RunContext
from padless.errors import UserError
from tests.recipes.lab import lines, write_rows
from tests.rewards.helpers import completion

ASKED = [{"role": "user", "content": "Sum?"}]
ECHO = "def echo(**given): return [{'score': 0, **{k: repr(v) for k, v in given.items()}}]\n"


def test_trls_own_rewards_run_unchanged(load):
    rewards = load(
        "from trl.rewards import accuracy_reward, think_format_reward, get_soft_overlong_punishment\n"
        "overlong = get_soft_overlong_punishment(4, 2)",
        functions=["accuracy_reward", "think_format_reward", "overlong"],
        weights={"think_format_reward": 0.25, "file": 2},
    )
    texts = (r"<think>Easy.</think>\boxed{4}", r"\boxed{5}")
    right, wrong = rewards([completion(text, ASKED, solution="$4$") for text in texts])
    assert right.parts == {"accuracy_reward": 1, "think_format_reward": 1, "overlong": -0.5}
    assert (right.total, wrong.total) == (1.5, -1)
    assert wrong.extra["accuracy_reward/answer_parsed"] == "[5, '5']"


def test_a_function_named_in_reward_functions_gets_the_same_arguments_as_in_trl(load, model_folder):
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    ids = tokenizer.encode("<think>a</think>b" + tokenizer.eos_token, add_special_tokens=False)
    context = RunContext(
        SimpleNamespace(tokenizer=tokenizer, images=ChatImages()),
        ("level", "other"),
        steps=8,
        steps_per_epoch=4,
    )
    rewards = load(ECHO, functions=["echo"], context=context)
    example = Example(0, (Sequence(np.array([5]), 1),), "Sum?", {"level": 3})

    def given(example):
        (score,) = rewards([Completion(example, "unused", ids, False)], steps_done=2)
        return {name.removeprefix("echo/"): value for name, value in score.extra.items()}

    plain = given(example)
    assert "global_step=2, max_steps=8, epoch=0.5" in plain.pop("trainer_state")
    assert plain.pop("log_extra").startswith("<function")
    assert plain.pop("log_metric").startswith("<function")
    assert plain == {
        "prompts": "['Sum?']",
        "completions": "['<think>a</think>b']",
        "completion_ids": f"[{ids}]",
        "level": "[3]",
        "other": "[None]",
    }
    example = replace(example, prompt=ASKED)
    assert given(example)["completions"] == repr([[{"role": "assistant", "content": "<think>a</think>b"}]])

    from trl.chat_template_utils import parse_response, qwen3_template

    tokenizer.response_template = qwen3_template
    parsed = parse_response(tokenizer, ids, prefix=[5])
    assert parsed["reasoning_content"] == "a"
    assert given(example)["completions"] == repr([[parsed]])


@pytest.mark.parametrize("functions", [[], ["compute_score"]])
def test_verls_compute_score_runs_unchanged(load, functions):
    rewards = load(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None, score=1.0):\n"
        "    return {'score': score * (solution_str == ground_truth), 'seen': [data_source, extra_info]}",
        functions=functions,
    )
    row = {"data_source": "gsm8k", "reward_model": {"ground_truth": "4"}, "extra_info": {"a": 1}, "score": 9}
    scores = rewards([completion("4", ASKED, **row), completion("4", answer="5")])
    assert [(score.total, *score.extra.values()) for score in scores] == [
        (1, ["gsm8k", {"a": 1}]),
        (0, [None, {}]),
    ]
    assert rewards([completion("4", reward_model={"style": "model"})])[0].total == 0
    with pytest.raises(UserError, match="needs `answer`"):
        rewards.check(completion("4").example)


def test_a_trl_style_rewards_singular_completion_argument_is_the_dataset_column(load):
    rewards = load(
        "def f(completions, completion): return [completions + completion == ['a', 'b']]", functions=["f"]
    )
    assert rewards([completion("a", data_completion="b")])[0].total == 1
    with pytest.raises(UserError, match="needs `completion`"):
        rewards.check(completion("a").example)


def test_functions_named_reward_or_reward_batch_get_text_even_if_listed_like_trl_functions(load):
    rewards = load(
        "def reward(prompt, completion): return completion == 'a'\n"
        "def reward_batch(prompts, completions): return [completions == ['a']]",
        functions=["reward", "reward_batch"],
    )
    assert rewards([completion("a", ASKED)])[0].parts == {"reward": 1, "reward_batch": 1}


@pytest.mark.parametrize(
    ("functions", "weights", "message"),
    [
        (["typo"], {}, "no function 'typo'. Its functions: graded"),
        (["graded"], {}, "needs `solution`"),
        (["graded"], {"typo": 1}, "names no reward.*graded"),
        (["graded", "graded"], {}, "twice"),
        (["exact"], {}, "Rename"),
    ],
)
def test_mistakes_in_reward_functions_are_explained(load, functions, weights, message):
    source = "def graded(completions, solution, **kwargs): ..."
    with pytest.raises(UserError, match=message):
        load(source, functions=functions, weights=weights).check(completion("").example)


FUNCTIONS = """
def progress(completions, trainer_state, log_metric, problem, **kwargs):
    assert problem == kwargs["prompts"]
    log_metric("turns", len(completions[0]))
    return [trainer_state.global_step] * len(completions)

def hinted(completion_ids, hint, **kwargs):
    return [h and {"score": sum(ids) % 7, "odd": True, "hint": h} for ids, h in zip(completion_ids, hint)]
"""


def test_a_run_logs_each_reward_functions_score_separately(lab, tmp_path):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    rows = [{"problem": ASKED, "answer": "4"}, {"problem": ASKED, "answer": "5", "hint": "five"}]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    settings = [f"data.path={path}", f"data.eval_path={path}", f"reward.path={tmp_path / 'mine.py'}"]
    settings += ["reward.functions=[progress,hinted]", "+reward.weights.hinted=0.5", "train.max_steps=2"]
    lab.run("grpo", tmp_path / "run", *settings)

    before, first, second = lines(tmp_path / "run")
    assert [first["reward/progress"], second["reward/progress"]] == [0, 1]
    assert [before["eval/reward_progress"], second["eval/reward_progress"]] == [0, 2]
    assert (second["reward/progress/turns"], second["reward/hinted/odd"]) == (1, 1)
    samples = lines(tmp_path / "run", "samples.jsonl")
    assert {(row["index"], row["answer"], row["extra"].get("hinted/hint")) for row in samples} == {
        (0, "4", None),
        (1, "5", "five"),
    }
    for row in samples:
        assert row["reward"] == row["parts"]["progress"] + 0.5 * (row["parts"]["hinted"] or 0)
    cut_off = [row["truncated"] for row in samples if row["step"] == 2]
    assert np.mean(cut_off) == pytest.approx(second["rollout/truncated"])

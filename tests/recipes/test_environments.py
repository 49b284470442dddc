"""Training on multi-turn episodes in an environment, end to end."""

import signal
from collections import Counter
from itertools import pairwise
from statistics import fmean, stdev

import pytest
import torch

from padless.checkpoints.load import read_tensors
from padless.model.heads import Critic
from padless.selftest import oracle
from tests.building import sequence
from tests.recipes.lab import assert_same_run, edited, finish, lines, logged_steps, saved, wait_for, weights
from tests.recipes.test_docs import copy_with_chatml_tokens
from tests.tiny import CHAT_TEMPLATE, tiny_model

# An environment whose episodes take one to three turns, and whose steps finish in random order.
GAME = """
import json, os, pathlib, random, time, weakref

alive = weakref.WeakSet()

def note(name, *values):
    with open(name, "a") as file:
        file.write(json.dumps([int(os.environ.get("RANK", 0)), *values]) + "\\n")

class Environment:
    def reset(self, seed, **row):
        note("resets", seed)
        alive.add(self)
        note("alive", len(alive))
        self.random, self.seed, self.points = random.Random(seed), seed, []
        return f" Task {self.random.randrange(99)}."

    def step(self, reply):
        time.sleep(random.SystemRandom().random() / 50)
        if pathlib.Path("broken").exists() and len(open("resets").readlines()) > 8:
            raise KeyError("the game is broken")
        self.forfeited = reply == "..."
        self.points.append(points := sum(reply.encode()) % 7 / 6)
        return f"<|end|>{self.random.random():.3f}", points, len(reply) % 3 == 1

def reward(prompt, completion, environment, turn_ids):
    note("played", environment.seed, turn_ids, environment.points, environment.forfeited)
    return 0.1 * len(turn_ids)

def reward_batch_of_ours(prompts, completions):
    note("batches", len(completions))
    return [0.0] * len(completions)
"""
# As with a reasoning model's, the generation prompt opens a block that earlier turns lack.
REWRITING = CHAT_TEMPLATE.replace("assistant\n{% endif %}", "assistant\nNow: {% endif %}")
SETTINGS = [
    *("env=text", "env.path=game.py", "env.max_turns=3", "reward.path=game.py", "data.max_length=140"),
    "rollout.stop=[a,e,i,o,u,t,n,s,r,h,l,d,c,m]",  # so that a random model's replies end
    *("rollout.max_new_tokens=12", "train.batch_size=2", "rollout.group_size=4", "eval.max_examples=0"),
    *("optimizer.beta1=0", "train.max_grad_norm=null", "train.minibatches=1"),
]


def prepare(folder):
    folder.mkdir()
    (folder / "game.py").write_text(GAME)
    (folder / "rewriting.jinja").write_text(REWRITING)
    return folder / "run"


def turn_rewards(played):
    """Return each episode's reward for each turn. The last turn's is the rest of the episode's total."""
    lowest = min(sum(points) + 0.1 * len(turns) for _, _, turns, points, _ in played)
    rewards = []
    for _, _, turns, points, forfeited in played:
        total, earlier = lowest if forfeited else sum(points) + 0.1 * len(turns), points[: len(turns) - 1]
        rewards.append([*earlier, total - sum(earlier)])
    return rewards


def grpo_advantages(played, discount):
    """Yield each episode's advantage at each sampled token."""
    returns = [
        [
            sum(row) if discount is None else sum(r * discount**k for k, r in enumerate(row[t:]))
            for t in range(3)
        ]
        for row in turn_rewards(played)
    ]
    for (_, seed, turns, *_), own in zip(played, returns):
        advantages = []
        for t, (_, reply) in enumerate(turns):
            rivals = [
                row[t]
                for (_, other_seed, other_turns, *_), row in zip(played, returns)
                if other_seed == seed and (discount is None or len(other_turns) > t)
            ]
            advantage = (own[t] - fmean(rivals)) / (stdev(rivals) + 1e-6) if len(rivals) > 1 else 0.0
            advantages += [advantage] * len(reply)
        yield torch.tensor(advantages)


def ppo_advantages(played, discount, lam=0.95):
    """Return each episode's whitened GAE at each sampled token, by the sum that defines it."""
    critic, rows = Critic(tiny_model(), seed=0), []
    head = tiny_model(), critic.value_weight, critic.value_bias
    for (_, _, turns, *_), by_turn in zip(played, turn_rewards(played)):
        values = [*torch.cat([oracle.values(*head, sequence(*turn)) for turn in turns]).tolist(), 0]
        turn_of = [t for t, (_, reply) in enumerate(turns) for _ in reply] + [len(turns)]
        deltas = [
            by_turn[turn] + discount * after - value if next_turn > turn else after - value
            for (turn, next_turn), (value, after) in zip(pairwise(turn_of), pairwise(values))
        ]
        tokens = range(len(deltas))
        sums = [
            sum(lam ** (j - i) * discount ** (turn_of[j] - turn_of[i]) * deltas[j] for j in tokens[i:])
            for i in tokens
        ]
        rows.append(torch.tensor(sums))
    return [(row - torch.cat(rows).mean()) / torch.cat(rows).std() for row in rows]


def expected_gradient(played, loss, discount):
    """Return the first update's gradient, scoring each turn alone after the prompt ids that it saw."""
    model = tiny_model()
    new = [
        torch.cat([oracle.logprobs(model, sequence(*turn)) for turn in turns]) for _, _, turns, *_ in played
    ]
    old = [row.detach() for row in new]
    advantages = (ppo_advantages if loss == "ppo" else grpo_advantages)(played, discount)
    if loss == "gspo":  # at a ratio of 1, its gradient is GRPO's
        oracle.grpo(new, old, old, advantages, 1, 1, beta=0).backward()
    else:
        (oracle.token_sum(new, old, advantages, 1, 1) / sum(map(len, new))).backward()
    return {f"policy/exp_avg/model.{name}": each.grad for name, each in model.named_parameters()}


@pytest.mark.parametrize(
    ("ranks", "loss", "template", "discount"),
    [(None, "dapo", "auto", None), (3, "gspo", "rewriting.jinja", 0.5), (None, "ppo", "auto", 0.5)],
)
def test_the_multi_turn_gradient_equals_scoring_each_turn_separately(
    ranks, loss, template, discount, lab, tmp_path
):
    run, recipe = prepare(tmp_path / "work"), "ppo" if loss == "ppo" else "grpo"
    settings = [f"loss={loss}", f"data.chat_template={template}", f"loss.turn_discount={discount or 'null'}"]
    if recipe == "ppo":
        settings += ["loss.beta=0", "loss.missing_eos_penalty=0"]
    else:
        settings += ["loss.resample_rounds=0", "loss.overlong_fraction=0"]
    lab.run(recipe, run, *SETTINGS, *settings, "train.max_steps=1", ranks=ranks)

    resets, played = lines(run.parent, "resets"), lines(run.parent, "played")
    assert sorted(Counter(seed for _, seed in resets).values()) == [4, 4], "once each, a seed a group"
    assert {rank for rank, _ in resets} == set(range(ranks or 1)), "no rank idles"
    stored = read_tensors(run / "checkpoints/step_000001")
    for name, gradient in expected_gradient(played, loss, discount).items():
        torch.testing.assert_close(stored[name], gradient, rtol=1e-3, atol=1e-5, msg=name)

    episodes = [turns for _, _, turns, *_ in played]
    assert len(set(map(len, episodes))) > 1
    for turns in episodes:
        for (prompt, reply), (later, _) in pairwise(turns):
            assert (later[: len(prompt + reply)] == prompt + reply) == (template == "auto")
            assert later.count(0) <= prompt.count(0) + 2, "the observation's <|end|> stays text"
    samples, metrics = lines(run, "samples.jsonl"), lines(run)[-1]
    assert sorted(sample["turns"] for sample in samples) == sorted(map(len, episodes))
    for sample in samples:
        assert [m["role"] for m in sample["messages"]].count("assistant") == sample["turns"]
        if sample["end"] in ("done", "out_of_turns"):
            assert sample["reward"] == pytest.approx(sample["parts"]["env"] + 0.1 * sample["turns"])
    assert metrics["rollout/turns"] == fmean(map(len, episodes))
    assert metrics["rollout/logprob_gap"] < 1e-4 < metrics["time/environment"]


def test_ppo_on_two_ranks_matches_one_and_a_batch_reward_sees_each_complete_group(lab, tmp_path):
    runs = [prepare(tmp_path / name) for name in ("one", "two")]
    settings = [*SETTINGS, "train.batch_size=1", "train.max_steps=2", "data.chat_template=rewriting.jinja"]
    settings += ["reward.functions=[reward_batch_of_ours]", "eval.max_examples=1"]
    settings += ["eval.samples=4", "eval.temperature=1", "loss.turn_discount=0.9"]
    lab.run("ppo", runs[0], *settings, "padding=global")
    lab.run("ppo", runs[1], *settings, ranks=2)
    assert_same_run(*runs)
    assert lines(runs[0], "samples.jsonl") == lines(runs[1], "samples.jsonl")
    assert {rank for rank, _ in lines(runs[1].parent, "resets")} == {0, 1}
    assert {size for _, size in lines(runs[1].parent, "batches")} == {4}
    assert "eval/pass@4" in lines(runs[1])[0]


FIXED_TOTAL = """
class Environment:
    first = None

    def reset(self):
        pass

    def step(self, reply):
        if self.first is None:
            self.first = sum(reply.encode()) % 7 / 8
            return "Again.", self.first, False
        return None, 1 - self.first, True
"""


def test_equal_totals_with_different_turns_are_a_signal_only_if_the_recipe_credits_turns(lab, tmp_path):
    work = prepare(tmp_path / "work").parent
    (work / "game.py").write_text(FIXED_TOTAL)
    settings = [*SETTINGS, "reward=none", "reward.path=null", "train.max_steps_without_signal=1"]
    settings += ["train.max_steps=2"]
    dapo = [*settings, "loss=dapo", "loss.overlong_fraction=0", "loss.resample_rounds=1"]

    assert "no learning signal" in lab.run("grpo", work / "totals", *dapo, fails=True).stderr
    assert len(lines(work / "totals", "samples.jsonl")) == 16, "the step drew a second batch"
    resume = [f"checkpoint.resume={work / 'totals'}", "loss.turn_discount=1"]
    assert "loss.turn_discount" in lab.run("grpo", work / "totals", *dapo, *resume, fails=True).stderr

    lab.run("grpo", work / "turns", *dapo, "loss.turn_discount=1")
    step = lines(work / "turns")[-1]
    assert step["reward/mean"] == 1 and step["rollout/equal_groups"] == 0 < step["train/grad_norm"]
    assert len(lines(work / "turns", "samples.jsonl")) == 16, "each step drew one batch"
    lab.run(
        "ppo", work / "ppo", *settings, "loss.turn_discount=1", "rollout.group_size=1", "train.batch_size=4"
    )

    assert "no learning signal" in lab.run("ppo", work / "ppo_totals", *settings, fails=True).stderr
    first_turn = "group_advantages(rollout.turn_rewards[:, 0].view_as(rewards), "
    script = edited("grpo", "group_advantages(rewards, ", first_turn, work)
    assert "learning signal" not in lab.run("grpo", work / "own", *settings, script=script).stdout


def test_a_run_that_is_killed_or_whose_environment_fails_resumes_exactly(lab, tmp_path):
    whole, broken = (prepare(tmp_path / name) for name in ("whole", "broken"))
    settings = [*SETTINGS, "train.max_steps=4"]
    lab.run("grpo", whole, *settings)
    assert max(count for _, count in lines(whole.parent, "alive")) < 16, "a step's instances end with it"

    (broken.parent / "broken").touch()
    result = lab.run("grpo", broken, *settings, fails=True)
    assert "In episode " in result.stderr and "the game is broken" in result.stderr
    assert "Traceback" not in result.stderr and saved(broken) == ["step_000001"]

    (broken.parent / "broken").unlink()
    (broken.parent / "game.py").write_text(GAME + "# fixed\n")
    resuming = [*settings, f"checkpoint.resume={broken}", "checkpoint.every=1"]
    process = lab.start("grpo", broken, *resuming)
    wait_for(lambda: logged_steps(broken) >= 2, process)
    process.send_signal(signal.SIGKILL)
    finish(process, fails=True)
    lab.run("grpo", broken, *resuming)
    torch.testing.assert_close(weights(broken / "model"), weights(whole / "model"), rtol=0, atol=0)
    assert lines(broken, "samples.jsonl") == lines(whole, "samples.jsonl")


def test_an_episodes_log_hides_the_values_of_environment_variables(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    settings = [
        "env=drawers",
        "env.max_turns=1",
        "data.system_prompt='Key: ${oc.env:TOKEN}'",
        "train.max_steps=1",
    ]
    built_in = ["data=drawers", "data.path=null", "data.eval_path=null", "eval.max_examples=1"]
    lab.run("grpo", run := tmp_path / "run", *settings, *built_in)
    assert not [path for path in run.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    for name in ("samples.jsonl", "eval_samples.jsonl"):
        assert lines(run, name)[0]["messages"][0]["content"] == "Key: ${oc.env:TOKEN}"


def test_a_tool_episodes_log_has_the_schemas_that_the_model_saw(lab, tmp_path):
    settings = [
        "env=calculator",
        "data=calculator",
        "data.path=null",
        "data.eval_path=null",
        "data.chat_template=chatml_tools",
        f"model.name_or_path={copy_with_chatml_tokens(lab.model, tmp_path / 'chatml')}",
    ]
    lab.run("grpo", run := tmp_path / "run", *settings, "eval_only=true", "eval.max_examples=1")
    (tool,) = lines(run, "samples.jsonl")[0]["tools"]
    assert tool["function"]["parameters"]["required"]

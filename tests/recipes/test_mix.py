"""Training on several data sources and evaluating on several sets, end to end."""

from collections import Counter
from statistics import fmean

import pytest

from tests.recipes.lab import ROWS, assert_same_run, lines, write_rows

GAME = """
class Environment:
    def reset(self, **row):
        self.turns = 0
        return " Go."

    def step(self, reply):
        self.turns += 1
        return "Again.", {base} + sum(reply.encode()) % 7 / 7, self.turns == {turns}
"""
MIX = "data=mix", "data.path=null", "data.eval_path=null"


def write_sources(folder):
    (folder / "sums.csv").write_text("task,answer\n" + "".join(f"{n} + 1?,{n + 1}\n" for n in range(6)))
    turns = [[("user", row["prompt"]), ("assistant", row["completion"])] for row in ROWS]
    chats = [{"messages": [{"role": role, "content": text} for role, text in each]} for each in turns]
    write_rows(folder / "chat.jsonl", chats)


def test_each_dataset_uses_its_own_reward_or_env_on_any_ranks_and_after_a_resume(lab, tmp_path):
    write_sources(tmp_path)
    # The size of a reward shows who gave it.
    (tmp_path / "own.py").write_text(
        "def reward(prompt, completion_ids): return 10 + sum(completion_ids) % 5 / 5"
    )
    (tmp_path / "short.py").write_text(GAME.format(base=20, turns=1))
    (tmp_path / "long.py").write_text(GAME.format(base=30, turns=2))
    settings = [
        *MIX,
        "+data.sources.sums={path:sums.csv,columns:{prompt:task},weight:2,eval_fraction:0.3,reward:{path:own.py}}",
        "+data.sources.chat={path:chat.jsonl}",
        "+data.sources.short={env:{name:text,path:short.py},size:3}",
        "+data.sources.long={env:{name:text,path:long.py},size:3}",
        "+eval.sets.again={env:{name:text,path:long.py},max_examples:1}",
        *("train.batch_size=5", "train.max_steps=2", "rollout.group_size=2", "data.max_length=300"),
        *("rollout.stop=[a,e,i,o,u,t,n,s,r,h,l,d,c,m]", "rollout.max_new_tokens=12", "eval.max_examples=2"),
        *("eval.max_new_tokens=30", "eval.temperature=1", "eval.top_p=0.9", "eval.every=1"),
    ]
    lab.run("grpo", run := tmp_path / "run", *settings)
    samples, held_out = lines(run, "samples.jsonl"), lines(run, "eval_samples.jsonl")
    for sample in samples + held_out:
        name = sample.get("source") or sample["set"]
        base = {"chat": 0, "sums": 10, "short": 20, "long": 60, "again": 60}
        assert 0 <= sample["reward"] - base[name] <= 2 and ("messages" in sample) == (
            name not in ("chat", "sums")
        )
    assert any(s["truncated"] for s in samples) and not any(s["truncated"] for s in held_out), "it has longer"
    assert {sample.get("turns") for sample in samples if sample["source"] == "long"} >= {2}
    first_turns = [[s["messages"][1] for s in held_out if s["set"] == name][:1] for name in ("long", "again")]
    assert first_turns[0] != first_turns[1], "equal prompts and indices in two sets must draw apart"

    for line in lines(run)[1:]:
        own = [sample for sample in samples if sample["step"] == line["step"]]
        assert Counter(sample["source"] for sample in own) == {"sums": 4, "chat": 2, "short": 2, "long": 2}
        assert line["reward/mean"] == pytest.approx(fmean(sample["reward"] for sample in own))
        assert (line["mix/sums/share"], line["mix/chat/share"]) == (0.4, 0.2)
        assert line["mix/sums/reward"] == pytest.approx(
            fmean(s["reward"] for s in own if s["source"] == "sums")
        )
        by_set = {
            name: fmean(s["reward"] for s in held_out if (s["step"], s["set"]) == (line["step"], name))
            for name in ("sums", "short", "long", "again")
        }
        assert {name: line[f"eval/{name}/reward"] for name in by_set} == pytest.approx(by_set)
        assert line["eval/reward"] == pytest.approx((sum(by_set.values()) - by_set["again"]) / 3)

    lab.run("grpo", resumed := tmp_path / "resumed", *settings, "train.max_steps=1", ranks=2)
    settings.append(f"checkpoint.resume={resumed}")
    lab.run("grpo", resumed, *settings)
    assert_same_run(resumed, run)
    assert lines(resumed, "samples.jsonl") == samples and lines(resumed, "eval_samples.jsonl") == held_out

    for name, addition in (("own.py", "\n# edited"), ("long.py", "# edited"), ("sums.csv", "Six?,6\n")):
        (tmp_path / name).write_text((tmp_path / name).read_text() + addition)
    changes = "+data.sources.chat.weight=3", "+data.sources.short.env.timeout=9"
    errors = lab.run(
        "grpo", resumed, *settings, *changes, "+data.sources.sums.reward.weights.f1=1", fails=True
    ).stderr
    for problem in (
        "data.sources.chat.weight was None, is 3",
        "data.sources.sums.reward.weights.f1 was None",
        "the training data differs",
        "the reward of sums in own.py has changed",
        "the env of long in long.py has changed",
    ):
        assert problem in errors
    assert "short" not in errors


def test_a_recipes_evaluation_runs_on_each_eval_set_without_affecting_training(lab, tmp_path):
    few = write_rows(tmp_path / "few.jsonl", [{"q": "Tide?", "chosen": "High.", "rejected": "Low."}])
    sets = f"+eval.sets.few={{path:{few},columns:{{prompt:q}}}}", f"+eval.sets.same={{path:{lab.rows}}}"
    result = lab.run("dpo", tmp_path / "run", *sets, "checkpoint.best=eval/few/loss", "train.max_steps=2")
    last = lines(tmp_path / "run")[-1]
    assert last["eval/same/loss"] == last["eval/loss"] != last["eval/few/loss"]
    assert "best eval/few/loss" in result.stdout and not any(key.startswith("mix/") for key in last)


def test_a_datasets_weight_in_a_mix_can_be_swept(lab, tmp_path):
    write_sources(tmp_path)
    sources = "+data.sources.sums={path:sums.csv,columns:{prompt:task}}", "+data.sources.chat.path=chat.jsonl"
    sweep = "-m", "+data.sources.sums.weight=0,3", "train.batch_size=4", "train.max_steps=1"
    shown = lab.run("sft", tmp_path / "sweep", *MIX, *sources, "data.eval_fraction=0.2", *sweep).stdout
    assert "data.sources.sums.weight=3" in shown
    assert "<svg" in (tmp_path / "sweep/report.html").read_text()
    runs = [lines(tmp_path / "sweep" / job) for job in "01"]
    assert [run[1]["mix/sums/share"] for run in runs] == [0, 0.75]
    start = runs[0][0]
    assert (
        start == runs[1][0] and start["eval/loss"] == (start["eval/sums/loss"] + start["eval/chat/loss"]) / 2
    )

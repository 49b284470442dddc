"""Training when the agent or the environment of some episodes raises or times out."""

import sys

import pytest
import torch

from tests.recipes.in_process import run_in_process
from tests.recipes.lab import ROOT, follow, lines, weights, write_rows

# Fails as the row says, unless the file `mended` exists. Each instance logs that it was closed.
GAME = """
import os, time

class Environment:
    def reset(self, fails):
        self.fails = None if os.path.exists("mended") else fails
        self.check("reset")

    def step(self, reply):
        self.check("step")
        time.sleep(1000 * (self.fails == "hang"))
        return "Go on.", sum(reply.encode()) % 7, False

    def close(self):
        with open("closed", "a") as file:
            file.write(".")
        self.check("close")

    def check(self, where):
        if self.fails == where:
            raise ConnectionError(f"no sandbox in {where}")
"""
SETTINGS = [
    *("env=text", "env.path=game.py", "env.max_turns=2", "reward=none", "reward.path=null"),
    *("sampler=sequential", "rollout.stop=[a,e,i,o,u,t,n,s,r,h,l,d,c,m]", "rollout.max_new_tokens=30"),
    "rollout.group_size=3",
]


def tasks(folder, *fails):
    (folder / "game.py").write_text(GAME)
    rows = [{"prompt": f"Task {n}.", "fails": each} for n, each in enumerate(fails)]
    path = write_rows(folder / f"{len(rows)}.jsonl", rows)
    return *SETTINGS, f"data.path={path}", f"data.eval_path={path}", "eval.max_examples=null"


@pytest.mark.parametrize(("recipe", "ranks"), [("grpo", 2), ("ppo", None), ("distill", None)])
def test_failed_episodes_have_no_effect_on_training(recipe, ranks, lab, tmp_path):
    full, cut, common = tmp_path / "full", tmp_path / "cut", ["train.max_steps=1", "eval.temperature=1"]
    flaky = *tasks(tmp_path, "", "", "reset", "step", "close"), "train.batch_size=5", "env.max_failed=0.6"
    result = lab.run(recipe, full, *flaky, *common, ranks=ranks)
    assert (tmp_path / "closed").read_text() == "." * (5 + 15 + 5)
    lab.run(recipe, cut, *tasks(tmp_path, "", ""), "train.batch_size=2", *common)

    torch.testing.assert_close(weights(full / "model"), weights(cut / "model"), atol=2e-5, rtol=0)
    for line, wanted in zip(lines(full), lines(cut), strict=True):
        keys = [
            key for key in wanted if key.startswith(("reward/", "train/", "critic/", "rollout/", "eval/"))
        ]
        keys = [key for key in keys if not key.endswith("/failed")]
        assert [line[key] for key in keys] == pytest.approx([wanted[key] for key in keys], rel=1e-3, abs=2e-5)
    assert line["train/grad_norm"] > 1e-3 and line["rollout/failed"] == line["eval/failed"] == 0.6
    assert "failed episodes 60%" in result.stdout
    assert result.stderr.count("step() in game.py failed: ConnectionError: no sandbox in step") == 1
    in_step = lines(full, "samples.jsonl")[9]
    assert (in_step["end"], in_step["reward"], in_step["messages"][-1]["role"]) == (
        "failed",
        None,
        "assistant",
    )
    assert "no sandbox in step" in in_step["error"]


def test_a_run_stops_past_the_share_and_resumes_once_mended(lab, tmp_path):
    settings = *tasks(tmp_path, "", "hang", "step", "step"), "train.batch_size=2", "eval.max_examples=0"
    settings += "train.max_steps=2", "env.max_failed=0.5", "env.timeout=1"
    result = lab.run("grpo", run := tmp_path / "run", *settings, fails=True)
    assert (
        "Left out 3 of 6 episodes, as in example 1: step() in game.py ran past env.timeout" in result.stderr
    )
    assert "6 of 6 episodes failed (100%), which is over env.max_failed=0.5" in result.stderr
    assert [line["rollout/failed"] for line in lines(run) if line["step"]] == [0.5]
    (tmp_path / "mended").touch()
    follow(result.stdout, tmp_path)
    assert [line["rollout/failed"] for line in lines(run) if line["step"]] == [0.5, 0]


def test_a_small_dataset_of_a_mix_stops_the_run_at_the_same_step_after_a_resume(lab, tmp_path):
    tasks(tmp_path, "reset", "reset")
    broken = "{path:2.jsonl,weight:1,env:{name:text,path:game.py,max_failed:0.5}}"
    mix = ["data=mix", "data.path=null", "data.eval_path=null", "eval.max_examples=0", "train.batch_size=2"]
    mix += [f"+data.sources.broken={broken}", f"+data.sources.plain={{path:{lab.rows},weight:1}}"]
    lab.run("grpo", run := tmp_path / "run", *mix, "train.max_steps=1", "checkpoint.every=1")
    result = lab.run("grpo", run, *mix, "checkpoint.resume=auto", fails=True)
    assert "Stopped after step 1" in result.stdout
    assert "over data.sources.broken.env.max_failed=0.5" in result.stderr


AGENT = """
import json, urllib.request

def run(base_url, api_key, model, prompt, fails):
    if fails != "silent":
        messages = [{"role": "user", "content": prompt}]
        body = json.dumps({"model": model, "messages": messages, "max_tokens": 2}).encode()
        headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
        urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)).read()
    return {"score": 1 / (fails != "raises"), "letters": len(prompt)}
"""


def test_generate_leaves_out_an_agent_that_raises_or_makes_no_call(lab, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    tasks(tmp_path, "", "silent", "raises", "")
    settings = [f"model.name_or_path={lab.model}", "env=agent", "env.path=agent.py", "output=out.jsonl"]
    settings += ["data=file", "data.path=4.jsonl", "rollout.group_size=2", "rollout.max_new_tokens=3"]
    result = run_in_process([sys.executable, ROOT / "recipes/generate.py", *settings], tmp_path, False)
    written = [(line["index"], line["reward"], line["extra"]) for line in lines(tmp_path, "out.jsonl")]
    assert written == [(index, 1, {"env/letters": 7}) for index in (0, 0, 3, 3)]
    assert "Left out 4 episodes" in result.stdout and "Left out 2 rows: the agent or" in result.stdout
    assert "example 1: run() in agent.py returned without calling the model" in result.stderr
    assert "example 2: run() in agent.py failed: ZeroDivisionError" in result.stderr

"""`engine=vllm`, from the command line."""

import json
from itertools import groupby

import pytest

from padless.config import SamplerConfig
from padless.data.samplers import make_sampler
from padless.engines.vllm.weight_sync import WeightVersion
from tests.engines.vllm.plain_client import PlainClient
from tests.recipes.lab import ROOT, ROWS, edited, lines, logged_steps, saved

GAME = """
class Environment:
    def reset(self, **row):
        self.turns = 0

    def step(self, reply):
        self.turns += 1
        return "Again.", sum(reply.encode()) % 7 / 6, self.turns == 2
"""


def on(url, staleness=0):
    return "engine=vllm", f"engine.url={url}", f"engine.max_staleness={staleness}"


def batches(folder):
    """The examples that were trained on, in order."""
    samples = lines(folder, "samples.jsonl")
    return [
        index for (_, index, _), _ in groupby((s["step"], s["index"], n // 3) for n, s in enumerate(samples))
    ]


def in_the_samplers_order(count):
    sampler = make_sampler(SamplerConfig("shuffled"), [1] * len(ROWS), 3)
    return [index for number in range(count) for index in sampler.batch(number)][:count]


def test_ppo_runs_an_environment_on_two_ranks(lab, server_url, served_model, tmp_path):
    (tmp_path / "game.py").write_text(GAME)
    game = "env=text", f"env.path={tmp_path / 'game.py'}", "data.max_length=300", "rollout.stop=[e,a,t,o]"
    settings = f"model.name_or_path={served_model}", "rollout.temperature=0.7", "train.max_steps=2"
    updates = "optimizer=muon", "model.freeze=[*.layers.0.mlp.*]"
    lab.run("ppo", tmp_path / "run", *on(server_url), *game, *settings, *updates, ranks=2)
    _, *steps = lines(tmp_path / "run")
    assert all(step["rollout/logprob_gap"] < 1e-3 < step["train/grad_norm"] for step in steps)
    assert all(step["time/waiting_for_generation"] > 0 < step["time/waiting_for_training"] for step in steps)
    samples = lines(tmp_path / "run", "samples.jsonl")
    assert all(each["versions"] == [each["step"] - 1] * each["turns"] for each in samples)
    assert max(each["turns"] for each in samples) == 2


def test_a_server_outage_loses_no_step_and_no_prompt(lab, stand_in, tmp_path, monkeypatch):
    """The server dies while generation runs ahead, and resampling draws an uneven number of batches."""
    run, stand_in.api_key = tmp_path / "run", "a-key-for-no-file"
    monkeypatch.setenv("VLLM_API_KEY", stand_in.api_key)
    (tmp_path / "reward.py").write_text(
        "def reward(completion_ids, **_):\n    return min(completion_ids) < 20\n"
    )
    settings = *on(stand_in.url, 2), "loss=cispo", "loss.resample_rounds=1", "train.max_steps=5"
    settings += f"reward.path={tmp_path / 'reward.py'}", "rollout.max_new_tokens=3"

    def trained():
        return (run / "samples.jsonl").exists() and len(lines(run)) > 1

    stand_in.before_completion = lambda body: "kill" if body.get("stream") and trained() else None
    stopped = lab.run("grpo", run, *settings, "engine.timeout=2", fails=True)
    done = lines(run)[-1]["step"]
    assert "has not served this run" in stopped.stderr and f"Stopped after step {done}" in stopped.stdout
    assert 0 < done < 5 and [int(name[5:]) for name in saved(run)] == [done]

    stand_in.before_completion = None
    stand_in.start()
    resumed = lab.run("grpo", run, *settings, f"checkpoint.resume={run}")
    steps = lines(run)[1:]
    assert [step["step"] for step in steps] == [1, 2, 3, 4, 5]
    assert steps[done]["rollout/staleness"] == 0 and steps[done]["rollout/logprob_gap"] < 1e-3
    assert batches(run) == in_the_samplers_order(len(batches(run))) and len(batches(run)) > 12
    stale = {each["step"] - 1 - each["versions"][0] for each in lines(run, "samples.jsonl")}
    assert {0} < stale <= {0, 1, 2}

    written = b"".join(file.read_bytes() for file in run.rglob("*") if file.is_file())
    assert stand_in.api_key not in str((stopped, resumed)) and stand_in.api_key.encode() not in written
    assert not list(run.glob("weights_for_vllm*"))


def test_eval_only_gives_the_same_completions_on_vllm_as_on_the_local_engine(
    lab, server_url, served_model, tmp_path
):
    settings = "eval_only=true", f"model.name_or_path={served_model}"
    lab.run("sft", tmp_path / "remote", *settings, *on(server_url))
    lab.run("sft", tmp_path / "local", *settings)
    remote, local = (lines(tmp_path / name, "samples.jsonl") for name in ("remote", "local"))
    assert [each["completion"] for each in remote] == [each["completion"] for each in local] != []
    assert not WeightVersion.parse(PlainClient(server_url).get("/weight_info")["weight_version"]).changed


def test_a_logprob_gap_between_trainer_and_vllm_that_appears_mid_run_stops_the_run(lab, stand_in, tmp_path):
    run = tmp_path / "run"
    stand_in.before_completion = lambda _: setattr(stand_in, "top_k", 5 if logged_steps(run) > 0 else None)
    result = lab.run("grpo", run, *on(stand_in.url), fails=True, ranks=2)
    assert "rollout/logprob_gap is" in result.stderr and "Stopped after step 1" in result.stdout
    assert json.loads((run / "run.json").read_text())["status"] == "failed"
    assert not list(run.glob("weights_for_vllm*"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rollout = run.generator.generate(step.examples, step.key)", "run.rollout(step)"),
        ("step.examples.pop(); rollout = run.rollout(step)", "cannot change step.examples"),
    ],
)
def test_max_staleness_raises_in_a_recipe_whose_rollouts_cannot_be_prefetched(
    lab, stand_in, tmp_path, line, message
):
    script = tmp_path / "copy.py"
    script.write_text((ROOT / "recipes/grpo.py").read_text().replace("rollout = run.rollout(step)", line))
    result = lab.run("grpo", tmp_path / "run", *on(stand_in.url, 1), script=script, fails=True)
    assert message in result.stderr


def test_with_max_staleness_a_recipe_can_generate_extra_samples_and_break_early(lab, stand_in, tmp_path):
    more = """\
        own = run.generator.generate(step.examples, step.key)
        replies = [tuple(each.completion.ids) for each in (*own.episodes, *rollout.episodes)]
        step.log({"train/distinct": len(set(replies)) / len(replies)})
        if step.number == 2:
            break
"""
    script = edited("grpo", "\n\nif __name__", f"{more}\n\nif __name__", tmp_path)
    lab.run("grpo", run := tmp_path / "run", *on(stand_in.url, 1), "optimizer.lr=1e-9", script=script)
    assert [line["train/distinct"] for line in lines(run)[1:]] == [1, 1] and "eval/reward" in lines(run)[-1]


def test_resuming_on_another_engine_switches_to_that_engines_default_importance_cap(
    lab, server_url, served_model, tmp_path
):
    run = tmp_path / "run"
    settings = f"model.name_or_path={served_model}", "checkpoint.resume=auto", "eval.max_examples=0"
    lab.run("grpo", run, *settings, "train.max_steps=1")
    chosen = lab.run("grpo", run, *settings, *on(server_url), "loss.importance_cap=3", fails=True)
    assert "loss.importance_cap was None, is 3" in chosen.stderr
    lab.run("grpo", run, *settings, *on(server_url), "train.max_steps=2")
    assert json.loads((run / "run.json").read_text())["config"]["loss"]["importance_cap"] == 2

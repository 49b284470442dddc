"""Training an agent that owns its loop, end to end."""

import signal

import pytest
import torch

from padless.checkpoints.load import read_tensors
from padless.run import load_recipe
from padless.run.build import build_run
from padless.selftest import oracle
from tests.building import sequence
from tests.recipes.in_process import run_in_process
from tests.recipes.lab import ROOT, finish, lines, logged_steps, wait_for, weights, write_rows
from tests.tiny import tiny_model, tiny_tokenizer

# A main conversation starts two sub-agents at once, asks for a summary, and goes on from that summary.
AGENT = """
import json, random, time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

def note(name, value):
    with open(name, "a") as file:
        file.write(json.dumps(value) + "\\n")

def run(base_url, api_key, seed, prompt):
    def ask(messages, text, **options):
        time.sleep(random.SystemRandom().random() / 100)
        messages.append({"role": "user", "content": text})
        note("sent", messages)
        body = json.dumps({"model": "gpt", "messages": messages, "temperature": 0, **options}).encode()
        headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
        with urlopen(Request(f"{base_url}/chat/completions", body, headers)) as response:
            messages.append(json.load(response)["choices"][0]["message"])
        return messages[-1]["content"]

    def delegate(task):
        messages = [{"role": "system", "content": "Help."}]
        ask(messages, task)
        return ask(messages, "Go on.", stop=list("aeiou"))

    main = [{"role": "system", "content": "Lead."}]
    plan = ask(main, f"{prompt[-9:]} {random.Random(seed).random():.2f}")
    results = ThreadPoolExecutor(2).map(delegate, [f"Look: {plan}", f"Check: {plan}"])
    summary = ask(main, "<|end|>".join(results) + " Sum up.")
    return sum(ask(main[:1], f"So far: {summary}").encode()) % 7 / 6

def reward(completion, turn_ids):
    note("played", turn_ids)
    return 0.0
"""
SETTINGS = ["env=agent", "env.path=agent.py", "reward.path=agent.py", "eval.max_examples=0"]
SETTINGS += ["train.batch_size=1", "rollout.group_size=4", "train.minibatches=1"]


def prepare(folder):
    folder.mkdir()
    (folder / "agent.py").write_text(AGENT)
    return folder / "run"


def test_an_agents_loss_and_gradient_equal_scoring_each_call_alone_on_one_rank_and_two(lab, tmp_path):
    run, on_two = prepare(tmp_path / "one"), prepare(tmp_path / "two")
    settings = [*SETTINGS, "loss=dapo", "loss.resample_rounds=0", "loss.overlong_fraction=0"]
    settings += ["train.max_steps=1", "optimizer.beta1=0", "train.max_grad_norm=null"]
    result = lab.run("grpo", run, *settings)
    lab.run("grpo", on_two, *settings, ranks=2)
    assert lines(on_two, "samples.jsonl") == lines(run, "samples.jsonl")
    assert result.stdout.count("override") == 1

    # The model saw what the agent sent, and where a reply came back, the ids that it had sampled.
    episodes, tokenizer = lines(run.parent, "played"), tiny_tokenizer()
    sent = tokenizer.apply_chat_template(
        lines(run.parent, "sent"), add_generation_prompt=True, tokenize=False
    )
    assert sorted(tokenizer.decode(prompt) for turns in episodes for prompt, _ in turns) == sorted(sent)
    for turns in episodes:
        starts = [prompt + reply for prompt, reply in turns]
        assert sum(prompt[: len(start)] == start for prompt, _ in turns for start in starts) == 3
    assert any(tokenizer.encode(tokenizer.decode(ids)) != ids for turns in episodes for ids, _ in turns)
    lasts = [turns[-1][1] for turns in episodes if "So far" in tokenizer.decode(turns[-1][0])]

    model = tiny_model()
    answers = [tokenizer.decode(ids).removesuffix("<|end|>") for ids in lasts]
    rewards = torch.tensor([sum(answer.encode()) % 7 / 6 for answer in answers])
    new = [torch.cat([oracle.logprobs(model, sequence(*turn)) for turn in turns]) for turns in episodes]
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    loss = oracle.token_sum(new, [row.detach() for row in new], advantages, 1, 1) / sum(map(len, new))
    loss.backward()
    for folder in (run, on_two):
        assert lines(folder)[-1]["train/loss"] == pytest.approx(loss.item(), rel=1e-3) and abs(loss) > 1e-4
        stored = read_tensors(folder / "checkpoints/step_000001")
        for name, weight in model.named_parameters():
            torch.testing.assert_close(
                stored[f"policy/exp_avg/model.{name}"], weight.grad, rtol=1e-3, atol=1e-5
            )


def test_ppo_with_an_agent_resumes_exactly_after_a_kill(lab, tmp_path):
    whole, killed = prepare(tmp_path / "whole"), prepare(tmp_path / "killed")
    settings = [*SETTINGS, "rollout.group_size=2", "checkpoint.every=1"]
    lab.run("ppo", whole, *settings)
    process = lab.start("ppo", killed, *settings)
    wait_for(lambda: logged_steps(killed) >= 2, process)
    process.send_signal(signal.SIGKILL)
    finish(process, fails=True)
    lab.run("ppo", killed, *settings, f"checkpoint.resume={killed}")
    torch.testing.assert_close(weights(killed / "model"), weights(whole / "model"), rtol=0, atol=0)
    assert lines(killed, "samples.jsonl") == lines(whole, "samples.jsonl")


def test_distillation_runs_an_agent_on_vllm(lab, stand_in, tmp_path):
    run, settings = prepare(tmp_path / "work"), [*SETTINGS[:2], *SETTINGS[3:], "data.max_length=300"]
    settings += ["engine=vllm", f"engine.url={stand_in.url}", "engine.max_staleness=1", "train.max_steps=2"]
    lab.run("distill", run, *settings, "rollout.group_size=2")
    assert all(step["rollout/turns"] == 7 and step["train/grad_norm"] > 0 for step in lines(run)[-2:])
    calls = [call for sample in lines(run, "samples.jsonl") for call in sample["calls"]]
    stopped = [call for call in calls if call["messages"][-1:] == [{"role": "user", "content": "Go on."}]]
    assert any(call["finish_reason"] == "stop" and call["sampled_tokens"] < 5 for call in stopped)


FEW_SHOT = """
from agent import Request, json, urlopen

def run(base_url, api_key, prompt):
    def ask(*messages):
        body = json.dumps({"model": "gpt", "messages": messages, "stop": list("AEIOUNTSR")}).encode()
        request = Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
        return json.load(urlopen(request))["choices"][0]["message"]

    hint = ask({"role": "user", "content": "A hint?"})["content"]
    shot = [{"role": "user", "content": "One?"}, {"role": "assistant", "content": "The agent wrote this."}]
    return len(ask(*shot, {"role": "user", "content": f"{prompt} {hint}"})["content"])
"""


def test_sft_on_generated_episodes_teaches_only_the_replies_that_the_model_sampled(lab, tmp_path):
    work = prepare(tmp_path / "work").parent
    (work / "few_shot.py").write_text(FEW_SHOT)
    rows = write_rows(work / "rows.jsonl", [{"prompt": "Two?", "calls": 3}])
    model = [f"model.name_or_path={lab.model}", "data=file"]
    settings = [f"data.path={rows}", "data.prompt_template='Now: {prompt}'", "rollout.max_new_tokens=99"]
    settings += ["env=agent", "env.path=few_shot.py", "output=out.jsonl"]
    run_in_process(["python", str(ROOT / "recipes/generate.py"), *model, *settings], work)
    [row] = lines(work, "out.jsonl")
    assert row["messages"][2]["content"].startswith("Now: Two?")
    assert row["completion"] == row["messages"][-1]["content"]
    assert (len(row["calls"]), row["data_calls"]) == (2, 3)

    with build_run(
        *load_recipe("sft").configure(
            [*model, f"data.path={work / 'out.jsonl'}", f"hydra.run.dir={work / 'sft'}"]
        )
    ) as run:
        [taught] = run.dataset[0].sequences
    assert tiny_tokenizer().decode(taught.response) == row["messages"][-1]["content"] + "<|end|>"

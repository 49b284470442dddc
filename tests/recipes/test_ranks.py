"""A run on several ranks matches the run on one, and an error on one rank ends them all."""

import socket
import sys
import time

import pytest

from tests.recipes.forked import FORK_RANKS, Forked, ForkedRanks, forked_launch
from tests.recipes.lab import RECIPES, ROOT, assert_same_run, finish, lines, read_metrics
from tests.report.wandb_file import offline_runs

# Inserted into a copy of ppo.py, after its loop.
INSPECTION = """
    from torch.distributed.tensor import DTensor
    from transformers import AutoModelForCausalLM

    for learner in (policy, critic, reference):
        parameters = list(learner.weights.module.parameters())
        assert all(isinstance(parameter, DTensor) for parameter in parameters)
        assert sum(p.to_local().numel() for p in parameters) < 0.51 * sum(p.numel() for p in parameters)
    assert all(isinstance(t, DTensor) for name, t in run.models.tensors().items() if "exp_avg" in name)
    model = policy.weights.module.model
    unmodified = AutoModelForCausalLM.from_pretrained(cfg.model.name_or_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    with policy.weights.unsharded() as plain:
        assert plain.model.dtype == run.models.dtype
        for each in (model, plain.model):
            assert each.model.rotary_emb.inv_freq.cpu().equal(unmodified.model.rotary_emb.inv_freq)
    run.logger.console.say(f"inspected in {run.models.dtype}")

if __name__"""
# The group outlives its destruction, as it does under FSDP, and no other thread gets Python's lock by asking.
LEAVING = """
import gc, sys, torch
from padless.parallel.ranks import Ranks

ranks, group = Ranks(), torch.distributed.group.WORLD
gc.freeze()
sys.setswitchinterval(100)
ranks.leave()
"""


# Every recipe shards adapters on two ranks. Two recipes also cover DDP, and all weights sharded on three
# ranks: SFT has dummy microbatches, and PPO has a reference model, a critic and generation.
ALSO_ON_TWO = {"sft": [("none", "fsdp"), ("none", "ddp"), ("default", "ddp")], "ppo": [("none", "ddp")]}


@pytest.mark.parametrize("recipe", RECIPES)
def test_two_and_three_ranks_match_one(recipe, lab, tmp_path):
    alone = {"none": tmp_path / "full", "default": tmp_path / "lora"}
    if recipe not in ALSO_ON_TWO:
        del alone["none"]
    options = {lora: [f"lora={lora}"] for lora in alone}
    if recipe == "grpo":  # it both generates and trains
        options["default"] += ["lora.use_dora=true", "lora.use_rslora=true"]
    for lora, folder in alone.items():
        lab.run(recipe, folder, *options[lora])
    for lora, way in [("default", "fsdp"), *ALSO_ON_TWO.get(recipe, [])]:
        two = lab.run(
            recipe, run := tmp_path / f"{lora}_{way}", *options[lora], f"distributed={way}", ranks=2
        )
        assert two.stdout.count("x 2, sharded by FSDP2" if way == "fsdp" else "x 2, replicated") == 1
        assert two.stderr == ""
        assert_same_run(run, alone[lora])
    if recipe not in ALSO_ON_TWO:
        return

    three = lab.run(recipe, tmp_path / "3", "train.gradient_checkpointing=true", ranks=3)
    assert "x 3, sharded by FSDP2" in three.stdout and three.stderr == ""
    assert_same_run(tmp_path / "3", alone["none"])
    assert lines(tmp_path / "3")[-1]["padding/pad_tokens"] > 0 or recipe == "ppo", "dummies ran"
    if recipe == "sft":
        lab.run(recipe, tmp_path / "dry", "dry_run=true", "assume.ranks=3")
        assert lines(tmp_path / "dry") == read_metrics(tmp_path / "3", "train/", "eval/")[1:]


def test_fsdp2_shards_policy_reference_and_critic_in_each_precision_and_with_offload(lab, tmp_path):
    script = tmp_path / "inspected.py"
    script.write_text((ROOT / "recipes" / "ppo.py").read_text().replace("\n\nif __name__", INSPECTION))
    sweep = ["-m", "train.precision=fp32,bf16", "distributed.cpu_offload=false,true", "train.max_steps=2"]
    sweep += ["train.minibatches=1", "train.batch_size=2", "eval.max_examples=1", "rollout.max_new_tokens=3"]
    shown = lab.run("ppo", tmp_path / "sweep", *sweep, script=script, ranks=2).stdout
    assert shown.count("inspected in torch.float32") == shown.count("inspected in torch.bfloat16") == 2
    assert_same_run(tmp_path / "sweep" / "1", tmp_path / "sweep" / "0")


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def test_two_machines_and_the_standard_launchers_give_the_same_run(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    lab.run("grpo", tmp_path / "one")

    port = free_port()
    flags = f"--nproc 1 --nnodes 2 --node-rank 0 --master-addr 127.0.0.1 --master-port {port}"
    first = forked_launch(lab.command("grpo", tmp_path / "two", launch=flags), tmp_path, fork_ranks=True)
    slurm = {
        "SLURM_STEP_NUM_NODES": "2",
        "SLURM_NODEID": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    command = lab.command("grpo", tmp_path / "two", launch="--nproc 1")
    second = forked_launch(command, tmp_path, fork_ranks=True, **slurm)
    assert finish(second).stdout == ""
    assert "x 2, sharded" in finish(first).stdout
    assert_same_run(tmp_path / "two", tmp_path / "one")

    accelerate = [sys.executable, "-m", "accelerate.commands.launch", "--use_fsdp", "--num_processes=2"]
    accelerate += [
        "--main_process_ip=127.0.0.1",
        f"--main_process_port={free_port()}",
        "--mixed_precision=bf16",
    ]
    command = accelerate + lab.command("grpo", tmp_path / "accelerate")[1:]
    shown = finish(Forked(command, tmp_path, **FORK_RANKS)).stdout
    assert "x 2, sharded" in shown
    assert_same_run(tmp_path / "accelerate", tmp_path / "one")


def test_a_sweep_on_two_ranks_makes_one_folder_and_one_wandb_run_per_job(lab, tmp_path):
    command = lab.command("sft", tmp_path, "-m", "sampler=shuffled,bucketed", "logger=wandb")
    finish(ForkedRanks(command[:-1], tmp_path, 2))  # without a folder, so the ranks have to agree on one
    (sweep,) = tmp_path.glob("multirun/sft/*")
    assert sorted(path.name for path in sweep.iterdir() if path.is_dir()) == ["0", "1"]
    assert [len(offline_runs(sweep / job)) for job in "01"] == [1, 1]


def test_one_ranks_error_ends_all_and_is_shown_once(lab, tmp_path):
    script, anchor = tmp_path / "faulty.py", "        batch = Batch"
    fault = "        if run.ranks.rank == 1:\n            raise KeyError(6 * 'x')\n"
    impatient = "from padless.parallel import failures\nfailures.SECONDS_TO_MEET = 0.5\n"
    script.write_text(impatient + (ROOT / "recipes" / "sft.py").read_text().replace(anchor, fault + anchor))
    started = time.monotonic()
    command = lab.command("sft", tmp_path / "run", launch="--nproc 2", script=script)
    errors = finish(forked_launch(command, tmp_path, fork_ranks=True), fails=True).stderr
    assert errors.count("xxxxxx") == errors.count("Traceback") == 1
    assert time.monotonic() - started < 250, "the launcher had to kill a rank"


def test_a_config_error_is_shown_once(lab, tmp_path):
    command = lab.command("sft", tmp_path / "run", "train.nonsense=1", launch="--nproc 2")
    errors = finish(forked_launch(command, tmp_path, fork_ranks=True), fails=True).stderr
    assert errors.count("There is no key train.nonsense") == 1
    assert "Traceback" not in errors


def test_a_world_size_without_a_launcher_is_an_error(lab, tmp_path):
    process = Forked(lab.command("sft", tmp_path / "run"), tmp_path, WORLD_SIZE="2")
    assert "launch.sh" in finish(process, fails=True).stderr


def test_ranks_leave_no_tensor_for_a_gloo_thread_to_free_while_python_exits(tmp_path):
    (script := tmp_path / "leaving.py").write_text(LEAVING)
    assert finish(forked_launch([ROOT / "launch.sh", "--nproc", "2", script], tmp_path)).stderr == ""

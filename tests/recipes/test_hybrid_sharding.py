"""`distributed=hsdp`: shards inside a machine, replicas across machines."""

import shutil
from types import SimpleNamespace

import pytest

from padless.config import RunConfig, validate
from padless.config.run import DryRunConfig
from padless.config.train import DistributedConfig
from padless.errors import UserError
from padless.parallel.ranks import resolve_shard_size
from tests.recipes.forked import ForkedRanks
from tests.recipes.lab import ROOT, assert_same_run, finish

COUNTING = """
import collections, torch.distributed as dist
calls = collections.Counter()
def all_reduce(tensor, *args, group=None, real=dist.all_reduce, **options):
    calls[group and tuple(dist.get_process_group_ranks(group))] += 1
    return real(tensor, *args, group=group, **options)
dist.all_reduce = all_reduce
"""
# Inserted into a copy of ppo.py, after its loop.
INSPECTION = """
    for learner in (policy, critic, reference):
        parameters = list(learner.weights.module.parameters())
        share = sum(p.to_local().numel() for p in parameters) / sum(p.numel() for p in parameters)
        assert 0.49 < share < 0.51
    updates = 2 * (2 + 2 + 1)  # of policy and critic. The last step has one prompt, and so one minibatch
    units = 1 + policy.weights.module.model.config.num_hidden_layers  # the root and the blocks
    assert calls[run.ranks.rank % 2, run.ranks.rank % 2 + 2] == updates * units, calls

if __name__"""


def stored_bytes(run):
    return sum(file.stat().st_size for file in run.glob("checkpoints/step_000003/tensors/*.distcp"))


def test_two_machines_of_two_ranks_match_one_process_and_all_reduce_once_per_update(lab, tmp_path):
    """PPO has three models and generates. The budget cuts its sequences, so some passes only run forward."""
    recipe = (ROOT / "recipes" / "ppo.py").read_text().replace("\n\nif __name__", INSPECTION)
    (script := tmp_path / "ppo.py").write_text(COUNTING + recipe)
    one, four = tmp_path / "one", tmp_path / "four"
    lab.run("ppo", one)
    command = lab.command("ppo", four, "distributed=hsdp", "checkpoint.every=2", script=script)
    shown = finish(ForkedRanks(command, tmp_path, 4, machines=2))
    assert "x 4, sharded by FSDP2 in 2 groups of 2" in shown.stdout and shown.stderr == ""
    assert_same_run(four, one)
    assert stored_bytes(four) < 1.5 * stored_bytes(one)

    shutil.rmtree(four / "checkpoints" / "step_000003")
    shutil.rmtree(four / "model")
    lab.run("ppo", four, f"checkpoint.resume={four}", "checkpoint.accept_new_code=true")
    assert_same_run(four, one)


def shard_size(local_ranks, assumed=None, name="hsdp", **keys):
    ranks = SimpleNamespace(
        size=len(local_ranks),
        gather=lambda _: local_ranks,
        accelerator=SimpleNamespace(local_process_index=0),
    )
    cfg = RunConfig(distributed=DistributedConfig(name, **keys), assume=DryRunConfig(assumed))
    validate(cfg.distributed, "distributed.")
    return resolve_shard_size(cfg, ranks).distributed.shard_size


def test_the_shard_size_defaults_to_the_ranks_of_one_machine():
    assert shard_size([0, 1, 2] * 2) == 3
    assert shard_size([0, 0]) == shard_size([0]) == 1
    assert shard_size([0, 1, 2, 3, 0, 1], shard_size=2) == 2
    assert shard_size([0], assumed=16, shard_size=8) == 8


@pytest.mark.parametrize(
    ("local_ranks", "keys", "words"),
    [
        ([0, 1, 2, 0], {}, "they have 1 to 3"),
        ([0, 1, 0, 1], {"shard_size": 3}, "must divide the number of ranks, which is 4"),
        ([0], {"assumed": 16}, "Set distributed.shard_size"),
        ([0], {"shard_size": 0}, "at least 1"),
        ([0, 1], {"name": "fsdp", "shard_size": 2}, "needs distributed=hsdp"),
    ],
)
def test_an_impossible_shard_size_is_refused(local_ranks, keys, words):
    with pytest.raises(UserError, match=words):
        shard_size(local_ranks, **keys)

"""The config of `data=mix`, and the order in which its sampler draws from the sources."""

from collections import Counter

import numpy as np
import pytest
from omegaconf import OmegaConf

from padless.config import RunConfig, SamplerConfig, validate
from padless.config.env import BUILT_IN_ENVS
from padless.config.tree import to_dataclass
from padless.data.samplers import MixSampler
from padless.errors import UserError
from padless.launch.compose import _inherit_overrides
from padless.parallel.ranks import Ranks
from padless.run.job import prepare_job
from padless.run.rewards_and_envs import open_rewards_and_envs
from padless.run.spec import RecipeSpec, validate_for_recipe
from padless.run.state import TrainState
from tests.recipes.lab import ROOT, write_rows
from tests.rewards.test_classifier import save_classifier

SIZES = {"a": 50, "b": 7, "c": 23}
SAMPLERS = ("shuffled", "sequential", "bucketed")


def config(sources=None, sets=None, data=None, **sections):
    data = ({"source": "mix", "sources": sources} if sources is not None else {}) | (data or {})
    values = {"model": {"name_or_path": "none"}, "data": data, "eval": {"sets": sets or {}}}
    validate(cfg := to_dataclass(RunConfig, values | sections))
    return cfg


def sampler(name, *weights, batch_size=8, seed=0):
    rng = np.random.default_rng(0)
    lengths = {source: rng.integers(1, 500, size) for source, size in SIZES.items()}
    return MixSampler(SamplerConfig(name, seed), lengths, dict(zip(SIZES, weights)), batch_size)


def draws(sampler, epochs):
    return [row for number in range(epochs * len(sampler)) for row in sampler.batch(number)]


def source_of(row):
    return "abc"[(row >= 50) + (row >= 57)]


@pytest.mark.parametrize("weights", [(1, 2, 1), (0.3, 0.001, 5), (1e-4, 1, 1), (3, 0, 1)])
def test_every_prefix_of_the_sample_order_has_the_datasets_in_proportion_to_their_weights(weights):
    given, expected = Counter(), []
    drawn = [(name, weight) for name, weight in zip(SIZES, weights) if weight]
    for _ in range(9 * sum(SIZES[name] for name, _ in drawn)):
        expected.append(min(drawn, key=lambda each: (given[each[0]] + 0.5) / each[1])[0])
        given[expected[-1]] += 1
    assert list(map(source_of, draws(sampler("shuffled", *weights), 9))) == expected


@pytest.mark.parametrize("name", SAMPLERS)
def test_without_weights_an_epoch_has_each_row_once(name):
    rows = draws(sampler(name, None, None, None), 3)
    assert [sorted(rows[start : start + 80]) for start in (0, 80, 160)] == [list(range(80))] * 3


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_batch_depends_only_on_the_seed_and_the_batch_index(name):
    in_order = sampler(name, 1, 2, None)
    batches = [in_order.batch(number) for number in range(45)]
    assert all(sampler(name, 1, 2, 1).batch(number) == batches[number] for number in (44, 3, 20))
    assert (sampler(name, 1, 2, 1, seed=1).batch(3) == batches[3]) == (name == "sequential")


def test_no_row_repeats_before_its_dataset_is_exhausted():
    rows = draws(sampler("shuffled", 1, 2, 1), 5)
    for source, size in SIZES.items():
        own = [row for row in rows if source_of(row) == source]
        first, second = own[:size], own[size : 2 * size]
        assert len(set(first)) == len(set(second)) == size and first != second
    assert [row for row in draws(sampler("sequential", 1, 2, 1), 2) if row < 50] == list(range(40))


def test_bucketing_samples_the_same_rows_and_batches_similar_lengths_but_not_repeats():
    plain, bucketed = (sampler(name, 4, 1, 2, batch_size=6) for name in ("shuffled", "bucketed"))
    assert sorted(draws(plain, 2)) == sorted(draws(bucketed, 2))
    spreads = [sum(np.ptp(each.lengths[each.batch(n)]) for n in range(28)) for each in (plain, bucketed)]
    assert spreads[1] < 0.5 * spreads[0]
    heavy = sampler("bucketed", 1, 8, 1)  # each row of b comes nine times an epoch
    assert max(max(Counter(heavy.batch(number)).values()) for number in range(20)) <= 2


def test_a_dataset_in_a_mix_inherits_the_top_level_settings():
    sources = {
        "plain": {"path": "a.csv"},
        "own": {"name": "x/y", "eval_split": "test", "system_prompt": None, "reward": {"path": "r.py"}},
        "game": {"env": "drawers", "weight": "2"},
        "tool": {"env": "calculator"},
        "free": {"env": {"name": "text", "path": "e.py"}, "reward": ["f1", "exact"]},
        "gone": None,
    }
    data = {"system_prompt": "Be brief.", "eval_fraction": 0.1, "prompt_template": "Q: {prompt}"}
    parts = config(sources, {"test": {"name": "x/z"}}, data, reward={"weights": {"exact": 2}}).data_sources
    assert {
        name: (p.data.source, p.data.system_prompt, p.data.eval_fraction, p.reward.weights, p.env.name)
        for name, p in parts.items()
    } == {
        "plain": ("file", "Be brief.", 0.1, {"exact": 2}, "none"),
        "own": ("hub", None, 0, {"file": 1}, "none"),
        "game": ("drawers", "Be brief.", 0, {}, "text"),
        "tool": ("calculator", "Be brief.", 0, {"math": 1}, "tools"),
        "free": ("env", "Be brief.", 0, {"f1": 1, "exact": 1}, "text"),
        "test": ("hub", "Be brief.", 0, {"exact": 2}, "none"),
    }
    assert parts["game"].weight == 2 and (parts["test"].data.split, parts["test"].data.eval_split) == (
        None,
        "test",
    )
    for name, settings in BUILT_IN_ENVS.items():
        assert OmegaConf.load(ROOT / f"conf/env/{name}.yaml").env == settings | {"path": f"builtin:{name}"}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"wieght": 2}, "data.sources.a has no key `wieght`"),
        ({"weight": "much"}, "data.sources.a.weight: Value 'much'"),
        ({"weight": -1}, "data.sources.a.weight must be at least 0"),
        ({"weight": 0}, "Every weight"),
        ({"columns": {"promt": "q"}}, "data.sources.a.columns.promt"),
        ({"reward": {"pth": "r.py"}}, "data.sources.a.reward.pth"),
        ({"reward": {"weights": {"file": 1}}}, "needs data.sources.a.reward.path="),
        ({"reward": "file"}, "{path: <a Python file>}"),
        ({"env": {"path": "e.py"}}, "needs `name`"),
        ({"max_length": 9}, "one data.max_length for the whole run"),
        ({"subset": "main"}, "data.sources.a.subset needs source=hub"),
        ({"path": None}, "names no data"),
    ],
)
def test_a_config_error_in_a_mix_names_its_dataset(entry, message):
    with pytest.raises(UserError, match=message):
        config({"a": {"path": "a.csv"} | entry})


def test_mix_settings_that_are_ambiguous_or_would_be_ignored_are_refused():
    one = {"a": {"path": "a.csv", "reward": "math"}}
    for message, arguments in {
        "needs sources": {"sources": {}},
        "data.sources needs data=mix": {"data": {"sources": one}},
        "set path for each dataset": {"sources": one, "data": {"path": "b.csv"}},
        "both have `a`": {"sources": one, "sets": one},
        "is not a valid name": {"sets": {"a/b": {"path": "a.csv"}}},
        "has no key `weight`": {"sets": {"a": {"path": "a.csv", "weight": 1}}},
        "No dataset would use the top-level reward": {"sources": one, "reward": {"weights": {"f1": 1}}},
    }.items():
        with pytest.raises(UserError, match=message):
            config(**arguments)
    for message, entry, reads in (
        (r"Say what to reward on eval\.sets\.b", {"path": "b.csv"}, "prompts"),
        ("An environment needs a recipe that generates", {"env": "drawers"}, "replies"),
    ):
        cfg = config(one, {"b": entry})
        with pytest.raises(UserError, match=message):
            validate_for_recipe(cfg, RecipeSpec(reads))


def test_datasets_in_a_mix_load_separately_but_share_a_reward_file_and_reward_model(model_folder, tmp_path):
    (reward := tmp_path / "r.py").write_text(
        f"open({str(tmp_path / 'loads')!r}, 'a').write('x')\ndef reward(prompt, completion, level): return 0"
    )
    rows = [{"task": f"Task {n}", "level": n} for n in range(4)]
    save_classifier(judge := tmp_path / "judge")
    rewards = {"path": str(reward), "name_or_path": str(judge)}
    entry = {"path": str(write_rows(tmp_path / "a.jsonl", rows)), "reward": rewards}

    def prepare(**second):
        named = entry | {"columns": {"prompt": "task"}}
        cfg = config(
            {"a": named, "b": entry | second}, {"seen": named}, model={"name_or_path": str(model_folder)}
        )
        return prepare_job(cfg, RecipeSpec("prompts"))

    with pytest.raises(UserError, match=r"In data\.sources\.b: .* data\.sources\.b\.columns\.prompt"):
        prepare()
    job = prepare(columns={"prompt": "task"}, prompt_template="Do: {prompt}")
    examples = job.data.train[3], job.data.train[4]
    assert [(each.source, each.index) for each in examples] == [("a", 3), ("b", 0)]
    assert ["Do: Task" in job.chat.decode(each.sequences[0].tokens) for each in examples] == [False, True]
    assert "seen: 4 of 4 held-out rows are also in the training data" in job.data.notes
    with open_rewards_and_envs(job, Ranks(), TrainState()) as tasks:
        for task in tasks.values():
            task.load()
    assert (tmp_path / "loads").read_text() == "x"
    assert len({id(task.rewards.rewards["model"]) for task in tasks.values()}) == 1


@pytest.mark.parametrize(
    "override",
    [
        "+data.sources.a.reward.path=r.py",
        "+data.sources.a={path:a.csv,reward:{path:r.py}}",
        "+data.sources= {a:{env:{name:text,path:e.py}}}",
        "+eval.sets.a.env.path=e.py",
        "++eval.sets.a.reward={path:r.py}",
        "eval= {sets:{a:{reward:{path:r.py}}}}",
    ],
)
def test_a_new_run_from_a_checkpoint_does_not_inherit_dataset_overrides_that_run_code(override):
    harmless = ["+data.sources.b={path:b.csv,reward:math,env:{name:text,path:builtin:drawers}}"]
    assert _inherit_overrides(harmless, []) == harmless
    with pytest.raises(UserError, match="does not inherit"):
        _inherit_overrides([*harmless, override], [])
    assert override in _inherit_overrides([*harmless, override], [override])


def test_a_new_run_from_a_checkpoint_that_restates_a_dataset_keeps_its_weight_override():
    overrides = ["+data.sources.a={path:a.csv,weight:1,reward:{path:r.py}}", "data.sources.a.weight=3"]
    assert _inherit_overrides(overrides, overrides[:1]) == overrides

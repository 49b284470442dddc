"""Each example that is a changed copy of a recipe stays close to it, uses documented names and resumes."""

import ast
import difflib
import re

import pytest
import torch

from tests.recipes.lab import ROOT, assert_identical, lines, read_metrics

# For each example: its recipe, the overrides for both, and those for the example alone.
EXAMPLES = {
    "curriculum_grpo.py": ("grpo", ["loss.resample_rounds=1"], []),
    "moving_reference_dpo.py": ("dpo", [], ["follow_rate=0.5"]),
    "sft_in_grpo.py": ("grpo", ["train.minibatches=2"], []),
}
SETTINGS = ["scheduler=constant", "checkpoint.every=1", "checkpoint.resume=auto", "eval.max_examples=0"]
each_example = pytest.mark.parametrize("name", EXAMPLES)


def read_pair(name):
    return (ROOT / f"recipes/{EXAMPLES[name][0]}.py").read_text(), (ROOT / "examples" / name).read_text()


def test_every_example_recipe_is_listed():
    recipes = {file.name for file in ROOT.glob("examples/*.py") if "@recipe" in file.read_text()}
    assert recipes == {*EXAMPLES, "focal_sft.py"}  # that one is written from scratch


@each_example
def test_it_differs_from_its_recipe_by_under_20_lines(name):
    changed = [line for line in difflib.ndiff(*map(str.splitlines, read_pair(name))) if line[0] in "+-"]
    assert len(changed) < 20, "\n".join(changed)


def padless_names(source):
    """Return what a script imports from padless, and the attributes that it reads of padless's objects."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("padless"):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Attribute) and not ast.unparse(node).startswith(("cfg.", "torch.")):
            names.add(node.attr)
    return {name for name in names if not any(hasattr(kind, name) for kind in (torch.Tensor, dict, list))}


@each_example
def test_it_uses_only_documented_names(name):
    spans = re.findall(r"`([^`\n]+)`", (ROOT / "docs/reference/types.md").read_text())
    in_recipe, in_example = map(padless_names, read_pair(name))
    assert set() < in_example - in_recipe <= set(re.findall(r"\w+", " ".join(spans)))


@each_example
def test_it_trains_otherwise_than_its_recipe_and_resumes_exactly(name, lab, tmp_path):
    recipe, shared, own = EXAMPLES[name]
    for folder, steps in (("whole", 4), ("resumed", 2), ("resumed", 4)):
        overrides = [*SETTINGS, *shared, *own, f"train.max_steps={steps}"]
        output = lab.run(recipe, tmp_path / folder, *overrides, script=ROOT / "examples" / name).stdout
    assert "after step 2" in output and lines(tmp_path / "whole")[-1]["train/grad_norm"] > 0
    assert_identical(tmp_path / "resumed", tmp_path / "whole")
    lab.run(recipe, tmp_path / "recipe", *SETTINGS, *shared, "train.max_steps=2")
    assert (
        read_metrics(tmp_path / "recipe")[-1]["train/loss"]
        != read_metrics(tmp_path / "whole")[1]["train/loss"]
    )


@pytest.mark.parametrize("setting", ["loss=simpo", "follow_every=0"])
def test_the_moving_reference_refuses_settings_under_which_nothing_would_move(setting, lab, tmp_path):
    script = ROOT / "examples/moving_reference_dpo.py"
    assert "This recipe needs" in lab.run("dpo", tmp_path / "run", setting, script=script, fails=True).stderr


@pytest.mark.parametrize(
    ("block", "name"), [(1, "curriculum_grpo.py"), (2, "moving_reference_dpo.py"), (3, "sft_in_grpo.py")]
)
def test_the_guide_shows_the_examples_own_changes(block, name):
    diff = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/guides/write-a-recipe.md").read_text(), re.DOTALL)[
        block
    ]
    for source, hidden in zip(read_pair(name), "+-"):
        shown = {line[1:] for line in diff.splitlines() if not line.startswith((hidden, "@@"))}
        assert shown <= set(source.splitlines())

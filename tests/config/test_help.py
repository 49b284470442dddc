"""A recipe's `--help` page, and the generated reference of keys."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from padless.config.keys import iter_keys
from padless.launch.arguments import CommandLine
from padless.launch.help import format_help, format_reference
from padless.launch.recipe import load_recipe
from padless.launch.recipe_schema import list_bundled_recipes, read_bundled_schema

ROOT = Path(__file__).resolve().parents[2]


def help_page(recipe, *arguments):
    return format_help(recipe, CommandLine.parse("recipe.py", [*arguments, "--help"]))


def test_the_generated_keys_md_is_up_to_date():
    stored = (ROOT / "docs/reference/keys.md").read_text(encoding="utf-8")
    assert stored == format_reference() + "\n", "Run: python -m padless.launch.help > docs/reference/keys.md"


@pytest.mark.parametrize("name", list_bundled_recipes())
def test_help_is_the_same_whether_the_recipe_is_imported_or_only_parsed(name):
    imported, parsed = load_recipe(name), read_bundled_schema(name)
    assert list(iter_keys(parsed.schema)) == list(iter_keys(imported.schema))
    assert (parsed.config_name, parsed.from_rewards) == (imported.config_name, imported.from_rewards)
    page = help_page(parsed)
    assert page == help_page(imported) and "${" not in page
    for key in iter_keys(imported.schema):
        assert (f"\n  {key.name}=" in page) != bool(imported.schema.why_unused(key.name))


def test_help_imports_no_torch():
    program = "import sys, padless.cli; padless.cli.main(); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", program, "grpo", "loss=gspo", "--help"]
    page = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "loss.ratio=sequence" in page and "The peak learning rate." in page


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("", "data.max_length=2048 train.batch_size=4 optimizer.lr=1e-5 reward.weights={f1:1.0}"),
        ("data=file", "data.max_length=4096 train.batch_size=32 optimizer.lr=1e-6 reward.weights={}"),
        ("data=file lora=default engine=vllm", "optimizer.lr=1e-5 loss.importance_cap=2.0"),
        ("seed=7 scheduler.warmup_steps=3", "sampler.seed=7 scheduler.warmup_ratio=0"),
        ("-m seed=1,2 loss=dapo", "loss=dapo loss.clip_high=0.28"),
    ],
)
def test_help_shows_values_with_the_given_overrides_applied(arguments, shown):
    assert set(shown.split()) <= set(help_page(read_bundled_schema("grpo"), *arguments.split()).split())


def test_help_does_not_reveal_environment_variables(monkeypatch):
    monkeypatch.setenv("PROMPT", "hunter22")
    overrides = ["data.system_prompt=${oc.env:PROMPT}", "logger.run_name=${data.system_prompt}"]
    page = help_page(read_bundled_schema("sft"), *overrides)
    assert "hunter22" not in page and "data.system_prompt=${oc.env:PROMPT}" in page


def test_a_copied_recipes_help_includes_its_own_keys_and_options(tmp_path):
    copy = Path(shutil.copy(ROOT / "recipes/dpo.py", tmp_path / "mine.py"))
    original = help_page(read_bundled_schema("dpo"))
    assert help_page(load_recipe(copy)) == original.replace("padless dpo", "python mine.py")

    copy.write_text(copy.read_text().replace("(RunConfig):\n", "(RunConfig):\n    scale: float = 2.0\n"))
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/big.yaml").write_text("# @package _global_\nscale: 3.0\n")
    page = help_page(load_recipe(copy), "--config-dir", str(tmp_path / "conf"), "experiment=big")
    assert "\n  scale=3.0\n" in page and "big, dpo_laptop" in page

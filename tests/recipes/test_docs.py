"""The manual's commands run on a tiny model, and the names, paths and links in it exist."""

import inspect
import re
import shlex
import shutil
from functools import reduce

import pytest

from padless import losses
from padless.batch import Batch
from padless.cli import main as padless_command
from padless.run import load_recipe, recipe
from padless.run.build import build_run
from tests.recipes.forked import Forked, forked_launch
from tests.recipes.in_process import run_in_process
from tests.recipes.lab import RECIPES, ROOT, finish, lines, write_rows

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]
NEEDS_A_DOWNLOAD = ("data=hub", "gsm8k", "reward=model", "textarena")  # only their configs are composed


def page_id(page):
    return str(page.relative_to(ROOT))


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def section(page, heading):
    """Return the text from a second-level heading to the next heading."""
    return page.read_text().partition(f"\n## {heading}\n")[2].partition("\n##")[0]


def first_column(text):
    """Return the code spans in the first column of the text's tables."""
    cells = re.findall(r"^\| (`.*?`) \|", text, re.MULTILINE)
    return [span for cell in cells for span in re.findall(r"`(.*?)`", cell)]


def training_commands():
    starts = ("python rloo.py", "python examples/", "./launch.sh", *(f"padless {name}" for name in RECIPES))
    text = "".join(block for page in PAGES for block in code_blocks(page, "bash")).replace("\\\n", " ")
    split = (shlex.split(line, comments=True) for line in text.splitlines() if line.startswith(starts))
    return sorted({shlex.join(words) for words in split})


def write_files_that_the_manual_names(folder):
    row = {"prompt": "Name a city.", "completion": "Rome", "keyword": "a"}
    for name in ("train", "test", "prompts"):
        write_rows(folder / f"{name}.jsonl", [row] * 3)
    write_rows(folder / "pairs.jsonl", [{"prompt": "Name a city.", "chosen": "Rome", "rejected": "No"}] * 3)
    write_rows(folder / "labelled.jsonl", [row | {"label": label} for label in (True, False, True)])
    (folder / "tasks.csv").write_text("task,fix\nFix it,Done\n")
    (folder / "my_reward.py").write_text(code_blocks(DOCS / "reference/rewards.md", "python")[0])
    (folder / "my_conf/experiment").mkdir(parents=True)
    preset = code_blocks(DOCS / "reference/configuration.md", "yaml")[0]
    (folder / "my_conf/experiment/mine.yaml").write_text(preset)

    guide, grpo = DOCS / "guides/write-a-recipe.md", (ROOT / "recipes/grpo.py").read_text()
    old, new = (line[1:] for line in code_blocks(guide, "diff")[0].splitlines())
    assert old in grpo
    function = code_blocks(guide, "python")[0]
    (folder / "rloo.py").write_text(grpo.replace(old, new).replace("@dataclass", f"{function}\n\n@dataclass"))


def copy_with_chatml_tokens(model_folder, folder):
    """Copy the tiny model and give its turn markers SmolLM2's names, which `chatml_tools` needs."""
    shutil.copytree(model_folder, folder)
    for file in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        file.write_text(re.sub(r"<\|(start|end)\|>", r"<|im_\1|>", file.read_text()))
    return folder


@pytest.mark.parametrize("command", training_commands())
def test_a_documented_command_runs(command, model_folder, tmp_path):
    write_files_that_the_manual_names(tmp_path)
    for name in ("recipes", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name)
    words = [word for word in shlex.split(command) if not word.startswith("model.name_or_path=")]
    if {"env=calculator", "env=tools"} & set(words):  # the documented model's template has tools
        words.append("data.chat_template=chatml_tools")
    if "data.chat_template=chatml_tools" in words:
        model_folder = copy_with_chatml_tokens(model_folder, tmp_path / "chatml")
    words += [f"model.name_or_path={model_folder}", "debug=smoke", "train.max_steps=2"]
    needs_a_download = any(word in command for word in NEEDS_A_DOWNLOAD)
    if words[0] == "padless" or needs_a_download:
        words[:2] = ["python", f"recipes/{words[1]}.py"]

    if needs_a_download:
        assert "max_steps: 2" in finish(Forked([*words, "--cfg=job"], tmp_path)).stdout
        return
    if words[0] == "./launch.sh":
        finish(forked_launch(words, tmp_path, fork_ranks=True))
    elif {"-m", "logger=wandb"} & set(words):
        finish(Forked(words, tmp_path))
    else:
        run_in_process(words, tmp_path)
    logs = list(tmp_path.rglob("metrics.jsonl"))
    assert logs
    assert {lines(log.parent)[-1]["step"] for log in logs} == {0 if "eval_only=true" in words else 2}


def test_each_stage_of_the_pipeline_loads_the_models_of_the_earlier_stages(model_folder, tmp_path):
    (script,) = code_blocks(DOCS / "guides/pipeline.md", "sh")
    for line in script.replace("\\\n", " ").splitlines():
        _, name, *overrides = shlex.split(line)
        if "model.name_or_path=" not in line:
            overrides.append(f"model.name_or_path={model_folder}")
        run_in_process(["python", ROOT / f"recipes/{name}.py", *overrides, "debug=smoke"], tmp_path)
    assert lines(tmp_path / "runs/distill")[0]["eval/loss"] > 0
    assert {"eval/reward_model", "eval/reward_f1"} <= lines(tmp_path / "runs/grpo")[-1].keys()


@pytest.mark.parametrize(
    ("guide", "example"),
    [
        ("rl-with-a-reward.md", "short_answer.py"),
        ("train-an-agent.md", "guess_number.py"),
        ("train-an-agent.md", "counter.py"),
        ("write-a-recipe.md", "focal_sft.py"),
    ],
)
def test_a_guide_shows_its_example_file_unchanged(guide, example):
    assert (ROOT / "examples" / example).read_text() in code_blocks(DOCS / "guides" / guide, "python")


def assert_exists(documented, objects):
    """Assert that a name such as `run.models.critic(lr)` exists, and that it takes those parameters."""
    path, _, parameters = documented.partition("(")
    root, *attributes = path.split(".")
    member = reduce(getattr, attributes, objects[root])
    if names := re.findall(r"\w+", parameters):
        assert list(inspect.signature(member).parameters)[: len(names)] == names, documented


def test_every_member_of_the_documented_types_exists(model_folder, tmp_path):
    page = DOCS / "reference/types.md"
    exec(code_blocks(page, "python")[0], {})  # the imports
    overrides = [f"model.name_or_path={model_folder}", "debug=smoke", f"hydra.run.dir={tmp_path / 'run'}"]
    with build_run(*load_recipe("grpo").configure(overrides)) as run:
        for step in run.steps():
            rollout, example = run.rollout(step), step.examples[0]
            objects = {
                "run": run,
                "step": step,
                "example": example,
                "sequence": example.sequences[0],
                "batch": rollout.batch,
                "rollout": rollout,
                "episode": rollout.episodes[0],
                "learner": run.policy,
                "loss": losses.sft_loss(rollout.logprobs, rollout.batch.loss_mask),
                "mean": losses.Mean(),
            }
            for name in objects:
                members = [span for span in first_column(section(page, name.title())) if "." in span]
                assert members, name
                for member in members:
                    assert_exists(member, objects | {"Batch": Batch, "Mean": losses.Mean})
            break

    functions = section(page, "Functions in `padless.losses`")
    for function in first_column(functions) + re.findall(r"`(\w+_loss)`", functions):
        assert_exists(function, vars(losses))
    assert first_column(section(page, "The recipe decorator")) == list(inspect.signature(recipe).parameters)


@pytest.mark.parametrize("command", ["launch", "serve", "export", "report", "dashboard", "selftest"])
def test_the_page_of_commands_lists_exactly_the_options_in_the_help(command, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["padless", command, "--help"])
    with pytest.raises(SystemExit):
        padless_command()
    options = re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE)
    assert set(first_column(section(DOCS / "reference/commands.md", f"padless {command}"))) == set(options)


def test_every_config_key_in_the_manual_is_in_the_key_reference():
    keys = {name for name in first_column((DOCS / "reference/keys.md").read_text()) if "=" not in name}
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    for page in PAGES:
        if page.name in ("types.md", "migrating.md"):  # these also name attributes, and verl's keys
            continue
        for name in re.findall(rf"[`' +]((?:{sections})\.[a-z_.]*[a-z])[`=]", page.read_text()):
            is_known = any(f"{name}.".startswith(f"{key}.") or key.startswith(f"{name}.") for key in keys)
            assert is_known or name.endswith((".py", ".pt", ".jsonl")), f"{name} in {page_id(page)}"


def anchors(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=page_id)
def test_every_link_and_anchor_exists(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_every_path_into_the_repository_exists(page):
    folders = "src|tests|benchmarks|recipes|examples|conf"
    for path in re.findall(rf"[` =]((?:{folders})/[\w/.-]*[\w/])", page.read_text()):
        assert (ROOT / path).exists(), path


def test_every_module_that_the_architecture_names_exists():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", (DOCS / "architecture.md").read_text())
    assert paths
    for path in paths:
        assert (ROOT / "src/padless" / path).exists() or (ROOT / path).exists(), path


def test_every_page_that_the_code_points_to_exists():
    files = [ROOT / "pyproject.toml", ROOT / "CHANGELOG.md", *(ROOT / "conf").rglob("*.yaml")]
    for folder in ("src", "recipes", "benchmarks", "examples", "tests"):
        files += (ROOT / folder).rglob("*.py")
    for file in files:
        for path, anchor in re.findall(r"\b(docs/[\w/-]+\.(?:md|svg))#?([\w-]*)", file.read_text()):
            assert (ROOT / path).exists(), f"{path} in {file}"
            assert not anchor or anchor in anchors(ROOT / path), f"{path}#{anchor} in {file}"

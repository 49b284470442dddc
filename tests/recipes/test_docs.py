"""The manual's commands run, at smoke size, and its links lead somewhere."""

import re
import shlex
import shutil

import pytest

from tests.recipes.forked import Forked, forked_launch
from tests.recipes.in_process import run_in_process
from tests.recipes.lab import RECIPES, ROOT, finish, lines, write_rows

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_A_DOWNLOAD = ("data=hub", "gsm8k", "reward=model", "textarena")  # these are only composed


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands():
    starts = ("python recipes/", "python rloo.py", "./launch.sh", *(f"padless {name}" for name in RECIPES))
    text = "".join(block for page in PAGES for block in blocks(page, "bash")).replace("\\\n", " ")
    split = (shlex.split(line, comments=True) for line in text.splitlines() if line.startswith(starts))
    return sorted({shlex.join(words) for words in split})


def write_what_the_docs_describe(folder):
    row = {"prompt": "Name a city.", "completion": "Rome", "keyword": "a"}
    for name in ("train", "test", "prompts", "rows"):
        write_rows(folder / f"{name}.jsonl", [row] * 3)
    write_rows(folder / "pairs.jsonl", [{"prompt": "Name a city.", "chosen": "Rome", "rejected": "No"}] * 3)
    write_rows(folder / "labelled.jsonl", [row | {"label": label} for label in (True, False, True)])
    (folder / "tasks.csv").write_text("task,fix\nMend it,Done\n")
    (folder / "my_reward.py").write_text(blocks(ROOT / "docs/rewards.md", "python")[0])
    for name, source in zip(("guess.py", "counter.py"), blocks(ROOT / "docs/environments.md", "python")):
        (folder / name).write_text(source)
    (folder / "my_conf/experiment").mkdir(parents=True)
    (folder / "my_conf/experiment/mine.yaml").write_text(blocks(ROOT / "docs/configuration.md", "yaml")[0])

    guide, recipe = ROOT / "docs/recipes.md", (ROOT / "recipes/grpo.py").read_text()
    old, new = (line[1:] for line in blocks(guide, "diff")[0].splitlines())
    assert old in recipe
    function = blocks(guide, "python")[0]
    (folder / "rloo.py").write_text(
        recipe.replace(old, new).replace("@dataclass", f"{function}\n\n@dataclass")
    )


def chatml_copy(model_folder, folder):
    """The tiny model with SmolLM2's names for its marks, which `chatml_tools` needs."""
    shutil.copytree(model_folder, folder)
    for file in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        file.write_text(re.sub(r"<\|(start|end)\|>", r"<|im_\1|>", file.read_text()))
    return folder


@pytest.mark.parametrize("command", commands())
def test_a_documented_command_runs(command, model_folder, tmp_path):
    write_what_the_docs_describe(tmp_path)
    shutil.copytree(ROOT / "recipes", tmp_path / "recipes")
    words = [word for word in shlex.split(command) if not word.startswith("model.name_or_path=")]
    if "env=calculator" in words:  # its model has the template from SFT
        words.append("data.chat_template=chatml_tools")
    if "data.chat_template=chatml_tools" in words:
        model_folder = chatml_copy(model_folder, tmp_path / "chatml")
    words += [f"model.name_or_path={model_folder}", "debug=smoke"]
    if words[0] == "padless":
        words[:2] = ["python", f"recipes/{words[1]}.py"]
    if any(need in command for need in NEEDS_A_DOWNLOAD):
        assert "max_steps: 2" in finish(Forked([*words, "--cfg=job"], tmp_path)).stdout
        return
    launched = words[0] == "./launch.sh"
    if launched:
        finish(forked_launch(words, tmp_path, fork_ranks=True))
    elif {"-m", "logger=wandb"} & set(words):
        finish(Forked(words, tmp_path))
    else:
        run_in_process(words, tmp_path)
    logs = list(tmp_path.rglob("metrics.jsonl"))
    assert logs
    assert {lines(log.parent)[-1]["step"] for log in logs} == {0 if "eval_only=true" in words else 2}


def test_each_stage_of_the_pipeline_takes_the_folders_of_those_before(model_folder, tmp_path):
    (script,) = blocks(ROOT / "docs/pipeline.md", "sh")
    for line in script.replace("\\\n", " ").splitlines():
        _, name, *settings = shlex.split(line)
        start = [f"model.name_or_path={model_folder}"] * ("model.name_or_path=" not in line)
        run_in_process(
            ["python", str(ROOT / f"recipes/{name}.py"), *settings, *start, "debug=smoke"], tmp_path
        )
    assert lines(tmp_path / "runs/distill")[0]["eval/loss"] > 0
    assert {"eval/reward_model", "eval/reward_f1"} <= lines(tmp_path / "runs/grpo")[-1].keys()


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]

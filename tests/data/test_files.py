"""Which files a path, a glob or a folder stands for, and in what order."""

import json

import pytest
from omegaconf import OmegaConf

from padless.config import DataConfig
from padless.data.load import load_data
from padless.errors import UserError


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Return a function that writes files, each with one row whose prompt is the file's name."""
    monkeypatch.chdir(tmp_path)

    def write(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(json.dumps({"prompt": name}) + "\n")

    return write


@pytest.fixture
def prompts(chat):
    def prompts(*overrides):
        config = OmegaConf.merge(DataConfig(source="file"), OmegaConf.from_dotlist(overrides))
        data = load_data(OmegaConf.to_object(config), chat, "prompts", 0, 512)
        return [[example.prompt for example in part] for part in (data.train, data.eval) if part]

    return prompts


@pytest.mark.parametrize(
    "path", ["a", "a/part-*.jsonl", "./**/part-*", "[a/part-1.jsonl,a/part-2*,a/*10.jsonl]"]
)
def test_shard_files_load_in_numeric_order(write, prompts, path):
    write("a/part-10.jsonl", "a/part-1.jsonl", "a/part-2.jsonl")
    write("a/README.md", "a/_SUCCESS", "a/.old.jsonl", "a/dataset_info.json")
    assert prompts(f"path={path}") == [["a/part-1.jsonl", "a/part-2.jsonl", "a/part-10.jsonl"]]


def test_a_list_of_paths_keeps_its_order_and_an_existing_path_is_not_globbed(write, prompts):
    write("b[1].jsonl", "b1.jsonl", "a.json")
    assert prompts("path=['b[1].jsonl',a.json]", "eval_path=[b1.jsonl]") == [
        ["b[1].jsonl", "a.json"],
        ["b1.jsonl"],
    ]


def test_a_folders_train_and_test_files_load_as_separate_splits(write, prompts):
    train, test = ["d/data/train-0.jsonl", "d/data/train-1.jsonl"], ["d/data/test-0.jsonl"]
    write(*train, *test)
    assert prompts("path=d") == [train]
    assert prompts("path=d", "eval_split=test") == [train, test]


@pytest.mark.parametrize(
    ("names", "override", "message"),
    [
        (["d/train.jsonl", "d/test.jsonl"], "eval_path=d", "has the splits test, train"),
        (["d/train.jsonl", "d/more.jsonl"], "split=train", r"has the splits \(unnamed\), train"),
        (["d/train.jsonl"], "eval_split=test", "has no splits"),
        (["d/train.jsonl"], "split=test", "has the splits train"),
        (["d/a.jsonl", "d/a.json"], "split=train", "several formats or folders"),
        (["d/main/a.jsonl", "d/socratic/a.jsonl"], "split=train", "several formats or folders"),
        (["d/a.xlsx"], "split=train", "holds no file that ends in"),
        (["d/a.jsonl"], "path=[d,e*.jsonl]", r"There is no file .*e\*.jsonl"),
    ],
)
def test_an_ambiguous_folder_is_refused(write, prompts, names, override, message):
    write(*names)
    with pytest.raises(UserError, match=message):
        prompts("path=d", override)


@pytest.mark.parametrize("line", ["{oops}", '{"other": 1}'])
def test_a_row_error_names_the_shard_file_that_has_the_row(write, prompts, tmp_path, line):
    write("a.jsonl")
    (tmp_path / "b.jsonl").write_text(f'{{"prompt": "p"}}\n{line}\n')
    with pytest.raises(UserError, match=r"\(2 files\), line 2 of b.jsonl: "):
        prompts("path=?.jsonl")

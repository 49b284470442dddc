"""A run's folder, when its files are damaged."""

import json
from contextlib import closing

import pytest

from padless.checkpoints.migrate import upgrade_run_metadata
from padless.errors import UserError
from padless.logging.files import METRICS, SAMPLES, RunFolder


def log(*rows):
    return b"".join(
        json.dumps({"step": row}).encode() + b"\n" if isinstance(row, int) else row for row in rows
    )


@pytest.fixture
def folder(tmp_path):
    with closing(RunFolder(tmp_path, resuming=False)) as folder:
        yield folder


@pytest.mark.parametrize("name", [METRICS, SAMPLES])
@pytest.mark.parametrize("line", [b'{"step": 2, "lo\n', b"\0\0\xff\r\0\n", b"[2]\n", b'{"stop": 2}\n'])
def test_a_damaged_line_is_reported_and_the_other_lines_survive(folder, name, line, capsys):
    (folder.path / name).write_bytes(log(1, line, 3, 4, line, b'{"step": 5'))
    folder.rewind({name: 3})
    assert (folder.path / name).read_bytes() == log(1, line, 3)
    assert f"{name}: line 2 is damaged" in capsys.readouterr().err
    assert folder.history() == ([{"step": 1}, {"step": 3}] if name == METRICS else [])


def test_a_damaged_step_number_does_not_cut_the_log_there(folder):
    (folder.path / METRICS).write_bytes(log(1, 82, 3, 4))
    folder.rewind({METRICS: 3})
    assert (folder.path / METRICS).read_bytes() == log(1, 82, 3)


@pytest.mark.parametrize(("last", "is_short"), [(2, False), (5, True)])
def test_a_truncated_log_warns_if_it_ends_before_the_checkpoints_step(folder, last, is_short, capsys):
    (folder.path / METRICS).write_bytes(log(1, 2, b'{"st'))
    folder.rewind({METRICS: last})
    assert (folder.path / METRICS).read_bytes() == log(1, 2)
    assert ("cut short: it ends at step 2" in capsys.readouterr().err) == is_short


@pytest.mark.parametrize("text", [b'{"format": 1, "rec', b"", b"\xff\0\0", b"[]"])
def test_a_checkpoint_stands_in_for_a_damaged_run_json(tmp_path, text, capsys):
    (tmp_path / "run.json").write_bytes(text)
    with pytest.raises(UserError, match=r"run\.json is damaged \(.+\), and the run has no checkpoint"):
        RunFolder(tmp_path, resuming=True)
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]

    (tmp_path / "checkpoints/step_000001").mkdir(parents=True)
    with closing(RunFolder(tmp_path, resuming=True)) as folder:
        folder.update_metadata(recipe="sft")
    assert json.loads((tmp_path / "run.json").read_bytes()) == upgrade_run_metadata(
        {"format": 1, "recipe": "sft"}
    )
    assert (tmp_path / "run.json.damaged").read_bytes() == text
    assert "run.json is damaged" in capsys.readouterr().err

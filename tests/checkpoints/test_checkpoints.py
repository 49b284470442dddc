"""Damage is found before a checkpoint is used, and opening one runs none of its code."""

import json
import pickle
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hydra.core.override_parser.overrides_parser import OverridesParser

from padless.checkpoints.load import parse_state, read_state, read_tensors
from padless.checkpoints.migrate import upgrade_state
from padless.checkpoints.save import CheckpointManager
from padless.config import CheckpointConfig
from padless.errors import UserError
from padless.parallel.ranks import Ranks
from tests.model.adapters import export_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
SHARD, INDEX = "tensors/__0_0.distcp", "tensors/.metadata"
FILES = [SHARD, INDEX, "state.json", "model_files/config.json", "model_files/tokenizer.json"]


def tensors(step):
    return {"weight": torch.arange(1.0, 8193).reshape(64, 128) * step, "count": torch.tensor(step)}


def state(loss):
    return {"recipe": "sft", "config": {}, "progress": {"metrics": {"eval/loss": loss}}, "later": ["key"]}


def write_files(folder):
    folder.mkdir()
    for name in ("config", "generation_config", "tokenizer"):
        (folder / f"{name}.json").write_text(json.dumps({"name": name, "size": 64}))


def save(checkpoints, step, loss=1.0):
    checkpoints.save(step, state(loss), tensors(step), write_files)
    return checkpoints.folder / f"step_{step:06d}"


def save_as_released(checkpoints, step, loss=1.0):
    path = checkpoints.folder / f"step_{step:06d}"
    dcp.save(tensors(step), checkpoint_id=path / "tensors", no_dist=True)
    write_files(path / "model_files")
    (path / "state.json").write_text(json.dumps({"format": 1} | state(loss)))
    return path


def opened(folder, **settings):
    return CheckpointManager(folder, CheckpointConfig(**{"keep": None} | settings), Ranks())


def names(checkpoints):
    return sorted(int(path.name.removeprefix("step_")) for path in checkpoints.folder.iterdir())


def zero(file):
    data = bytearray(file.read_bytes())
    start = len(data) // 2
    data[start : start + 4096] = bytes(len(data[start : start + 4096]))
    file.write_bytes(data)


def halve(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def refusal(checkpoints, path):
    """Return the error that both `load` and `read_tensors` raise, and check that nothing was loaded."""
    live = tensors(9)
    with pytest.raises(UserError) as loading:
        checkpoints.load(path, live)
    with pytest.raises(UserError) as reading:
        read_tensors(path, "count")
    torch.testing.assert_close(live, tensors(9))
    assert str(loading.value) == str(reading.value)
    return str(loading.value)


@pytest.fixture
def checkpoints(tmp_path):
    return opened(tmp_path / "checkpoints")


@pytest.fixture(params=[save, save_as_released])
def write(request):
    return request.param


def test_an_intact_checkpoint_loads_and_a_second_save_updates_its_metrics(checkpoints, write):
    path, live = write(checkpoints, 1), tensors(9)
    assert read_state(path) == upgrade_state({"format": 1} | state(1.0), path)
    save(checkpoints, 1, loss=2.0)
    assert read_state(path) == upgrade_state({"format": 1} | state(2.0), path)
    checkpoints.load(path, live)
    torch.testing.assert_close([live, read_tensors(path)], [tensors(1)] * 2)
    zero(path / SHARD)
    assert "does not match its checksum" in refusal(checkpoints, path)


@pytest.mark.parametrize("harm", [zero, halve, Path.unlink, lambda file: file.write_bytes(b"")])
def test_damage_to_any_file_raises_an_error_that_names_it_and_suggests_the_earlier_checkpoint(
    checkpoints, write, harm
):
    earlier = write(checkpoints, 1)
    for step, name in enumerate(FILES, 2):  # so the one just before is damaged too
        if (write, harm, name) == (save_as_released, Path.unlink, FILES[-1]):
            continue  # nothing says that it was there
        harm((path := write(checkpoints, step)) / name)
        message = refusal(checkpoints, path)
        assert message.startswith(f"{path} is damaged: {name} ") and "()" not in message
        assert message.endswith(f"\ncheckpoint.branch={earlier}")


def test_a_renamed_damaged_checkpoint_also_suggests_an_intact_one(checkpoints):
    earlier, renamed = save(checkpoints, 1), save(checkpoints, 2).rename(checkpoints.folder / "during_step_3")
    halve(renamed / SHARD)
    assert refusal(checkpoints, renamed).endswith(f"checkpoint.branch={earlier}")


def test_one_flipped_bit_anywhere_in_a_checkpoint_is_detected(checkpoints):
    path = save(checkpoints, 1)
    for name in FILES:
        whole = (path / name).read_bytes()
        for place in range(0, len(whole), 1 if name == "state.json" else len(whole) // 12):
            (path / name).write_bytes(whole[:place] + bytes([whole[place] ^ 2]) + whole[place + 1 :])
            with pytest.raises(UserError, match=f"damaged: {name} .* no intact checkpoint beside it"):
                read_tensors(path)
        (path / name).write_bytes(whole)


def test_the_suggested_override_is_quoted_for_the_shell_and_hydra(tmp_path):
    checkpoints = opened(tmp_path / """lr=1,"é" it's""")
    halve(save(checkpoints, 1) / "state.json")
    later = save(checkpoints, 2)
    with pytest.raises(UserError) as error:
        read_state(checkpoints.folder / "step_000001")
    (override,) = shlex.split(str(error.value).splitlines()[-1])
    assert OverridesParser.create().parse_override(override).value() == str(later)


def test_a_non_checkpoint_folder_or_a_newer_format_is_not_reported_as_damaged(checkpoints, tmp_path):
    with pytest.raises(UserError, match="is not a checkpoint"):
        read_state(tmp_path)
    checkpoints.save(1, state(1.0) | {"format": 2}, tensors(1), write_files)
    with pytest.raises(UserError, match="step_000001 is in format 2, which needs a newer padless"):
        read_state(checkpoints.latest())


@pytest.mark.parametrize("name", ["state.json", SHARD])
def test_a_damaged_best_checkpoint_is_skipped_and_not_pruned(checkpoints, write, name, capsys):
    zero(write(checkpoints, 1, loss=0.1) / name)
    resumed = opened(checkpoints.folder, keep=1, best="eval/loss")
    assert resumed.is_best({"eval/loss": 0.5})
    best, _, last = (save(resumed, step, loss) for step, loss in ((2, 0.5), (3, 0.7), (4, 0.6)))
    assert (resumed.best(), names(resumed)) == (best, [1, 2, 4])
    assert capsys.readouterr().err.count(f"step_000001 is damaged: {name}") == 1
    zero(best / SHARD)
    assert resumed.best() == last

    save(without_best := opened(checkpoints.folder, keep=1), 5)
    assert (without_best.best(), names(without_best)) == (None, [5])


@pytest.mark.parametrize("harm", [zero, halve, Path.unlink])
def test_if_the_best_checkpoint_is_corrupted_during_a_run_a_later_one_becomes_the_best(
    tmp_path, harm, capsys
):
    checkpoints = opened(tmp_path, keep=1, best="eval/loss")
    damaged, _ = save(checkpoints, 1, loss=0.1), save(checkpoints, 2, loss=0.9)
    harm(damaged / "state.json")
    assert checkpoints.is_best({"eval/loss": 0.5})
    best, _ = save(checkpoints, 3, loss=0.5), save(checkpoints, 4, loss=0.7)
    assert (checkpoints.best(), names(checkpoints)) == (best, [1, 3, 4])
    assert capsys.readouterr().err.count("step_000001 is damaged: state.json") == 1


class Planted:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def edit_index(path, edit):
    index = pickle.loads((path / INDEX).read_bytes())
    edit(index)
    (path / INDEX).write_bytes(pickle.dumps(index))


def test_loading_a_checkpoint_never_executes_code_from_its_pickles(checkpoints, tmp_path):
    planted = Planted(tmp_path / "ran")
    in_index, in_bytes, in_tensor = (save_as_released(checkpoints, step) for step in (1, 2, 3))
    edit_index(in_index, lambda index: setattr(index, "planner_data", planted))
    assert "io.open, which is not allowed" in refusal(checkpoints, in_index)

    shutil.rmtree(in_bytes / "tensors")
    dcp.save(tensors(2) | {"count": planted}, checkpoint_id=in_bytes / "tensors", no_dist=True)
    assert "BytesStorageMetadata" in refusal(checkpoints, in_bytes)

    def point_at_planted(index):
        (place,) = (place for key, place in index.storage_data.items() if key.fqn == "count")
        torch.save(planted, file := in_tensor / "tensors/planted")
        place.relative_path, place.offset, place.length = file.name, 0, file.stat().st_size

    edit_index(in_tensor, point_at_planted)
    with pytest.raises(UserError, match="Cannot read"):
        read_tensors(in_tensor)
    assert not planted.file.exists()


def test_a_checkpoint_cannot_grant_itself_trust_remote_code(checkpoints):
    config = {"model": {"trust_remote_code": True}, "lora": {}}
    checkpoints.save(1, state(1.0) | {"config": config}, tensors(1), write_files)
    with pytest.raises(UserError, match="pass --trust-remote-code"):
        export_checkpoint(checkpoints.latest(), None)


def test_a_checkpoint_cannot_refer_to_files_outside_its_folder(checkpoints):
    other, pointing, linking = (save_as_released(checkpoints, step) for step in (1, 2, 3))
    for target in (f"../../{other.name}/{SHARD}", str(other / SHARD)):
        edit_index(
            pointing,
            lambda index, to=target: setattr(next(iter(index.storage_data.values())), "relative_path", to),
        )
        assert "points outside its folder" in refusal(checkpoints, pointing)
    (linking / "model_files/notes.txt").symlink_to(other / "state.json")
    assert "model_files/notes.txt is a link" in refusal(checkpoints, linking)


def test_tensor_metadata_that_omits_part_of_a_tensor_is_rejected(checkpoints):
    path = save_as_released(checkpoints, 1)
    edit_index(path, lambda index: index.state_dict_metadata["weight"].chunks.clear())
    assert "lacks a part of weight" in refusal(checkpoints, path)


@pytest.mark.parametrize("figure", ["eval/reward", "eval/gsm8k/pass@4"])
def test_a_higher_mean_reward_is_not_the_best_if_many_more_episodes_went_unscored(figure, tmp_path):
    checkpoints, unscored = opened(tmp_path, keep=1, best=figure), f"{figure.rpartition('/')[0]}/unscored"
    steps = [(0.3, 0.5), (0.4, 0.0), (0.5, 0.05), (0.6, 0.1), (1.0, 0.9)]
    for step, (reward, share) in enumerate(steps, 1):
        metrics = {figure: reward, unscored: share}
        assert checkpoints.is_best(metrics) == (step <= 3)
        checkpoints.save(step, state(0) | {"progress": {"metrics": metrics}}, tensors(step), write_files)
    assert checkpoints.best_metrics() == {"step": 3, figure: 0.5, unscored: 0.05}
    assert not checkpoints.is_best({figure: 1.0, unscored.replace("unscored", "cut_off"): 1.0})


def test_a_nan_metric_is_never_the_best(tmp_path):
    checkpoints = opened(tmp_path, keep=None, best="eval/loss")
    _, best = (save(checkpoints, step, loss) for step, loss in ((1, float("nan")), (2, 0.5)))
    assert checkpoints.best() == best


def test_finding_the_best_checkpoint_parses_each_state_json_only_once(tmp_path, monkeypatch):
    read = []
    monkeypatch.setattr(
        "padless.checkpoints.save.parse_state", lambda path: read.append(path) or parse_state(path)
    )
    checkpoints, saved = opened(tmp_path, best="eval/loss", keep=3), []
    for step, loss in enumerate([3.0, 1.0, 2.0], 1):
        saved.append(save(checkpoints, step, loss))
        assert not checkpoints.is_best({"eval/loss": 4.0})
    assert checkpoints.best_metrics() == {"step": 2, "eval/loss": 1.0} and read == saved
    checkpoints.replace_eval_metrics(saved[0], {"eval/loss": 0.5})
    assert checkpoints.best_metrics() == {"step": 1, "eval/loss": 0.5}

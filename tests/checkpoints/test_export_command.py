"""Which folders `padless export` needs, and which it writes."""

import pytest

from padless.errors import UserError
from tests.model.adapters import export_checkpoint


@pytest.mark.parametrize(("recipe", "has_adapter"), [("sft", True), ("reward_model", False)])
def test_a_nonempty_adapter_folder_blocks_an_export_only_if_it_writes_an_adapter(
    recipe, has_adapter, lab, tmp_path
):
    lab.run(recipe, run := tmp_path / "run", "lora=default", "train.max_steps=1", "checkpoint.every=1")
    (taken := tmp_path / "out-adapter").mkdir()
    (taken / "notes.txt").write_text("mine")
    if has_adapter:
        with pytest.raises(UserError, match="out-adapter is not empty"):
            export_checkpoint(run, tmp_path / "out")
    else:
        assert (export_checkpoint(run, tmp_path / "out") / "config.json").exists()
    assert [file.name for file in taken.iterdir()] == ["notes.txt"]

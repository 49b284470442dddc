"""A model's identity follows its content, and not its location."""

import json
import os
import shutil

import pytest
import torch
from huggingface_hub import constants

from padless.config import LoraConfig, ModelConfig
from padless.errors import UserError
from padless.model import identity
from padless.model.identity import describe_difference, identify_model, pin_source
from padless.model.loading import load_model
from padless.model.lora.apply import add_lora
from tests.tiny import publish, tiny_model


def of(folder):
    return identify_model(ModelConfig(str(folder)))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


@pytest.mark.parametrize("shard", ["20KB", "1GB"])
def test_a_models_hash_survives_moving_its_folder_but_not_changing_one_byte(shard, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model().save_pretrained("here", max_shard_size=shard)
    before = json.loads(json.dumps(of("here")))
    assert pin_source(ModelConfig("here"), before) == ModelConfig(str(tmp_path / "here"))
    assert describe_difference(before, of(shutil.copytree("here", "there"))) is None

    file = max((tmp_path / "here").glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    assert describe_difference(before, of("here")) == f"the weights in {tmp_path / 'here'} have changed"
    tiny_model(rms_norm_eps=0.1).config.save_pretrained("there")
    assert "has other settings" in describe_difference(before, of("there"))


def test_a_large_file_is_hashed_again_only_after_it_changes(tmp_path, monkeypatch):
    reads, read = [], identity._sha256
    monkeypatch.setattr(identity, "_MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(identity, "_sha256", lambda path: reads.append(path) or read(path))
    tiny_model().save_pretrained(tmp_path)
    before, stat = of(tmp_path), reads[0].stat()
    assert of(tmp_path) == before and len(reads) == 1
    tiny_model(seed=1).save_pretrained(tmp_path)
    os.utime(reads[0], ns=(stat.st_atime_ns, stat.st_mtime_ns))  # as `cp -p` would
    assert describe_difference(before, of(tmp_path))


def test_the_recorded_hub_commit_reloads_the_same_weights_for_a_model_and_an_adapters_base(hub, tmp_path):
    first = publish(tiny_model(), hub, "lab/tiny", "a" * 40)
    adapted = add_lora(tiny_model(), LoraConfig(rank=2), seed=0)
    adapted.peft_config["default"].base_model_name_or_path = "lab/tiny"
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    sources = [ModelConfig("lab/tiny"), ModelConfig(str(tmp_path / "adapter"))]
    records = [identify_model(source) for source in sources]
    assert describe_difference(records[0], of(first)) is None

    publish(tiny_model(seed=1), hub, "lab/tiny", "b" * 40)
    for source, before in zip(sources, records):
        changed = describe_difference(before, identify_model(source))
        assert changed == "lab/tiny@bbbbbbbb has other weights than lab/tiny@aaaaaaaa had"
        assert identify_model(pin_source(source, before)) == before
        torch.testing.assert_close(
            load_model(pin_source(source, before)).state_dict(), tiny_model().state_dict()
        )


def test_a_folder_without_a_model_gives_a_clear_error(hub, tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        of(tmp_path / "absent")
    with pytest.raises(UserError, match="lab/absent"):
        of("lab/absent")
    tiny_model().config.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"no model\.safetensors"):
        of(tmp_path)

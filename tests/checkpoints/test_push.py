"""`padless export --push` and the model card, against a local stand-in for the Hub."""

import json
import shlex
import shutil
import sys

import pytest
import torch
from huggingface_hub import ModelCard, constants, hf_api
from transformers import AutoModelForCausalLM, AutoTokenizer

from padless.checkpoints.hub import HubRepository, Provenance, write_card
from padless.cli import main
from padless.errors import UserError
from tests.checkpoints.hub_stand_in import TOKEN, Hub, Repo
from tests.recipes.lab import lines, weights
from tests.tiny import save_tiny


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        # What HF_ENDPOINT and its like set, which huggingface_hub read when it was imported.
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "1")
        yield server


@pytest.fixture
def export(monkeypatch):
    def command(*words):
        monkeypatch.setattr(sys, "argv", ["padless", "export", *map(str, words)])
        main()

    monkeypatch.setattr("padless.launch.process.prepare_process", lambda: None)
    return command


@pytest.fixture(scope="module")
def trained(lab, tmp_path_factory):
    """A run whose learning rate is so high that its best step is not its last."""
    folder = tmp_path_factory.mktemp("push") / "run"
    settings = ["optimizer.lr=0.5", "scheduler.warmup_steps=3", "eval.every=1", "checkpoint.best=eval/loss"]
    lab.run("sft", folder, "lora=default", "data.system_prompt=Confidential", *settings)
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def test_a_pushed_checkpoint_is_private_and_loads_from_the_hub(run, hub, export, tmp_path, tmp_path_factory):
    export(run, tmp_path / "out", "--push", "tuned")
    repo = hub.repos["ada/tuned"]
    assert repo.private
    model = AutoModelForCausalLM.from_pretrained("ada/tuned")
    expected = weights(tmp_path / "out")
    torch.testing.assert_close(
        {name: model.state_dict()[name] for name in expected}, expected, rtol=0, atol=0
    )
    assert AutoTokenizer.from_pretrained("ada/tuned").chat_template
    for private in (str(tmp_path_factory.getbasetemp()), "Confidential", TOKEN):
        assert [name for name, content in repo.files.items() if private.encode() in content] == []

    card = ModelCard(repo.files["README.md"].decode())
    metadata = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["padless", "sft"]}
    assert card.data.to_dict() == metadata
    for fact in (
        "step 3.",
        f"| `eval/loss` | {lines(run)[-1]['eval/loss']:.4g} |",
        "| `optimizer.lr` | 0.5 |",
    ):
        assert fact in card.text


def test_unrecognised_documents_in_a_local_model_folder_are_exported_but_not_uploaded(
    lab, hub, export, tmp_path, capsys
):
    source = tmp_path / "source"
    save_tiny(source)
    (source / "notes.md").write_text("Confidential")
    (source / "license.txt").write_text("Terms")
    lab.run("sft", tmp_path / "run", f"model.name_or_path={source}", "train.max_steps=1")
    export(tmp_path / "run", tmp_path / "out")
    for folder in (tmp_path / "run/model", tmp_path / "out"):
        (folder / "results.md").write_text("Added for the Hub")
        export(folder, "--push", folder.name)
        assert (folder / "notes.md").read_text() == "Confidential"
        pushed = hub.repos[f"ada/{folder.name}"].files.keys()
        assert pushed & {"notes.md", "license.txt", "results.md"} == {"license.txt", "results.md"}
        assert "lists them: notes.md" in capsys.readouterr().out


def test_the_model_card_reports_the_runs_best_step(run, hub, export):
    best = min(lines(run)[1:], key=lambda line: line["eval/loss"])
    assert best["step"] < 3
    export(run / "model", "--push", "ada/best", "--public")
    assert not hub.repos["ada/best"].private
    card = hub.repos["ada/best"].files["README.md"].decode()
    assert f"step {best['step']}." in card and f"| `eval/loss` | {best['eval/loss']:.4g} |" in card

    shutil.rmtree(run / f"checkpoints/step_{best['step']:06d}")
    assert Provenance.from_model_folder(run / "model").step is None


def test_an_older_runs_model_card_never_reports_a_nan_step_or_a_damaged_checkpoint_as_best(run):
    metadata, history = json.loads((run / "run.json").read_text()), lines(run)
    best = metadata.pop("best")["step"]
    (run / "run.json").write_text(json.dumps(metadata))
    diverged = history[-1] | {"eval/loss": float("nan")}
    history = [diverged, *history[:-1]]  # `max` keeps a NaN that comes first
    (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in history))
    assert Provenance.from_model_folder(run / "model").step == best

    (run / f"checkpoints/step_{best:06d}/state.json").write_text("{")
    assert Provenance.from_model_folder(run / "model").step is None


def test_nothing_is_uploaded_without_the_push_flag(run, hub, export):
    export(run)
    assert "library_name: peft" in (run / "model_step_000003-adapter/README.md").read_text()
    with pytest.raises(SystemExit, match="need --push"):
        export(run, "--public")
    with pytest.raises(SystemExit, match="base model is a local folder"):
        export(run / "adapter", "--push", "tuned")
    (run / "model/notes.txt").symlink_to(run / "run.json")
    with pytest.raises(SystemExit, match="is a link"):
        export(run / "model", "--push", "tuned")
    assert hub.requests == []


def test_push_errors_are_reported_before_exporting(run, hub, export, monkeypatch):
    def refused(message, *words):
        with pytest.raises(SystemExit, match=message):
            export(run, "--push", *words)
        assert not list(run.glob("model_step*"))

    hub.repos = {"ada/open": Repo(False), "ada/closed": Repo(True), "ada/used": Repo(True, {"a.txt": b""})}
    refused("must be in the form", "a/b/c")
    refused("alphanumeric", "")
    refused("rights to create", "grace/tuned")
    refused("is public", "open")
    refused("is private", "closed", "--public")
    refused("already holds a.txt", "used")
    hub.role = "read"
    refused("can only read", "tuned")
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    refused("Invalid user token", "tuned")
    monkeypatch.delenv("HF_TOKEN")
    refused("hf auth login", "tuned")
    assert len(hub.repos) == 3


def test_a_failed_upload_prints_a_working_retry_command(run, hub, export, tmp_path):
    hub.is_full = True
    with pytest.raises(SystemExit, match="storage limit") as failure:
        export(run, tmp_path / "my model", "--push", "tuned", "--public")
    assert list(hub.repos["ada/tuned"].files) == [".gitattributes"]
    (tmp_path / "my model/README.md").write_text("Edited")
    hub.is_full = False
    export(*shlex.split(str(failure.value).partition("padless export ")[2]))
    sent = {file.name: file.read_bytes() for file in (tmp_path / "my model").iterdir()}
    assert hub.repos["ada/tuned"].files == sent | {".gitattributes": b""}
    assert sent["README.md"] == b"Edited"


def test_push_with_replace_deletes_only_old_files_that_would_affect_loading_the_model(
    run, hub, export, capsys
):
    stale = ["adapter_config.json", "model-00001-of-00002.safetensors", "model.safetensors.index.json"]
    kept = ["notes.md", "model/model.safetensors", "model.gguf"]
    hub.repos["ada/used"] = repo = Repo(True, dict.fromkeys([*stale, *kept, "README.md"], b"old"))
    export(run / "model", "--push", "used", "--replace")
    assert [name for name, content in repo.files.items() if content == b"old"] == kept
    said = capsys.readouterr().out.splitlines()
    assert [line.partition("history: ")[2] for line in said[-2:]] == ["README.md", ", ".join(stale)]


def test_a_concurrent_push_by_someone_else_is_not_overwritten(run, hub):
    repository = HubRepository.open("tuned", public=False, replace=False)
    hub.repos["ada/tuned"].files["config.json"] = b"theirs"
    with pytest.raises(UserError, match="A commit has happened since"):
        repository.push({"config.json": run / "model/config.json"})


def card_of(folder, base, data, may_download=True):
    (folder / "config.json").write_text(json.dumps({"architectures": ["LlamaForSequenceClassification"]}))
    loss = {"beta": 0.1, "hint": "Confidential", "margin": "${oc.env:MARGIN}"}
    run = {"recipe": "mine", "config": {"data": data, "loss": loss}, "sources": {"model": base}}
    write_card(folder, Provenance(run, 2, {"eval/a`|\n<b>": 0.5}), may_download)
    return ModelCard.load(folder / "README.md")


def test_the_model_card_names_the_base_model_and_datasets_on_the_hub(hub, tmp_path):
    hub.repos["org/base"] = repo = Repo(False, {"README.md": b"---\nlicense: mit\n---\n"})
    hub.datasets = {"org/pairs"}
    base, data = {"name_or_path": "org/base", "revision": repo.sha}, {"source": "hub", "name": "org/pairs"}
    assert card_of(tmp_path, base, data, may_download=False).data.license is None
    assert hub.requests == []
    assert card_of(tmp_path, base, data).data.to_dict() == {
        "base_model": "org/base",
        "datasets": ["org/pairs"],
        "library_name": "transformers",
        "license": "mit",
        "pipeline_tag": "text-classification",
        "tags": ["padless", "mine"],
    }
    hub.datasets.add("tools")
    mix = {"source": "mix", "sources": {"a": {"name": "org/pairs", "env": {"name": "tools"}}, "b": None}}
    assert card_of(tmp_path, base, mix).data.datasets == ["org/pairs"]


@pytest.mark.parametrize(("name", "revision"), [("${oc.env:NAME}", "0" * 40), ("folder/Confidential", None)])
def test_the_model_card_contains_no_local_path_environment_variable_or_raw_markup(tmp_path, name, revision):
    card = card_of(tmp_path, {"name_or_path": name, "revision": revision}, {"source": "hub", "name": name})
    assert "oc.env" not in card.content and "Confidential" not in card.content
    assert "| `loss.beta` | 0.1 |" in card.text and "| `eval/a   <b>` | 0.5 |" in card.text

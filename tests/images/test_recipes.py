"""Recipes encode each image once, and save a model that transformers runs as it was trained."""

import json

import peft
import pytest
import torch

from padless.batch import Batch
from padless.errors import UserError
from padless.run import build_run
from padless.run.job import prepare_job
from tests.images.lab import IMAGES, VisionLab, encoded_images, stock_eval_loss
from tests.recipes.in_process import load_bundled
from tests.recipes.lab import lines, write_rows
from tests.recipes.test_run_state import train_on
from tests.tiny_vision import StockModel

TRAIN_VISION = "model.train_vision=true", "optimizer.lr=1e-2"
IMAGE_PART = {"type": "image", "path": "0.png"}
TEXT_ENVIRONMENT = """
class Environment:
    def reset(self): ...

    def step(self, reply):
        return "", 0, True
"""


def edit_processor(folder, **changes):
    file = folder / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_ppo_encodes_each_image_once_for_sampling_the_reference_the_critic_and_all_updates(tmp_path):
    VisionLab(tmp_path, "idefics3").run(
        "ppo", run := tmp_path / "run", "train.max_steps=1", "eval.max_examples=0"
    )
    assert encoded_images(run) == [3]
    assert lines(run)[-1]["padding/images"] == 6 * 3


def test_the_export_and_the_adapter_have_the_trained_tower_and_the_image_settings(tmp_path):
    lab, run = VisionLab(tmp_path, "gemma3"), tmp_path / "run"
    settings = *TRAIN_VISION, "lora=default", "+data.image_kwargs.do_normalize=false", "checkpoint.every=2"
    lab.run("sft", run, *settings)
    trained_loss, stock = pytest.approx(lines(run)[-1]["eval/loss"], abs=1e-3), StockModel(run / "model")
    assert stock_eval_loss(stock) == trained_loss
    stock.model = peft.PeftModel.from_pretrained(StockModel(lab.model).model, run / "adapter")
    assert stock_eval_loss(stock) == trained_loss
    assert json.loads((run / "run.json").read_text())["showcase"]

    edit_processor(lab.model, rescale_factor=0.5)  # which leaves the tokens as they are
    refusal = lab.run("sft", run, *settings, f"checkpoint.resume={run}", fails=True)
    assert "the image processor's settings differ" in refusal.stderr


def test_the_reference_keeps_the_starting_tower_and_a_moving_one_follows(tmp_path):
    lab = VisionLab(tmp_path, "gemma3")
    arguments = lab.command("sft", tmp_path / "run", *TRAIN_VISION, "train.max_steps=1")[2:]
    with build_run(*load_bundled("sft").configure(arguments)) as run:
        reference, moving = run.models.reference(), run.models.moving_reference()
        start = run.policy.score(batch := Batch.of_examples(run.dataset[:2]))
        for step in run.steps():
            train_on(run, step)
            trained = run.policy.score(batch)
            assert (trained - start).abs().max() > 0.1
            torch.testing.assert_close(
                [reference.score(batch), moving.score(batch)], [start] * 2, atol=1e-3, rtol=0
            )
            moving.follow()
            torch.testing.assert_close(moving.score(batch), trained, atol=1e-3, rtol=0)
    exported_loss = stock_eval_loss(StockModel(tmp_path / "run/model"))
    assert exported_loss == pytest.approx(lines(tmp_path / "run")[-1]["eval/loss"], abs=1e-3)


def test_a_teacher_with_other_tokens_for_an_image_is_refused(tmp_path):
    lab = VisionLab(tmp_path, "idefics3")
    edit_processor(lab.teacher, do_image_splitting=False)
    assert "other tokens than the student's" in lab.run("distill", tmp_path / "run", fails=True).stderr


def test_a_run_that_reads_on_trains_on_a_late_image_if_its_first_rows_have_the_column(tmp_path, monkeypatch):
    monkeypatch.setattr("padless.data.load.SMALL_BYTES", 0)
    monkeypatch.setattr("padless.data.loader.MIN_EXAMPLES", 8)
    lab, row = VisionLab(tmp_path, "qwen3_vl"), {"prompt": "Which?", "completion": "red"}
    settings = "sampler=sequential", "train.max_steps=1", "data.eval_path=null"
    arguments = lab.command("sft", tmp_path / "run", *settings)[2:]
    write_rows(lab.rows, [row | {"image": None}] * 20 + [row | {"image": "0.png"}])
    with build_run(*load_bundled("sft").configure(arguments)) as run:
        assert not run.job.has_images
        logprobs = run.policy.score(Batch.of_examples([run.dataset[20]]))
    stock = StockModel(lab.model)
    expected = stock.logprobs([IMAGES[0], "Which?"], stock.processor.tokenizer.encode("red<|end|>"))
    torch.testing.assert_close(logprobs.flatten(), expected.detach(), atol=1e-3, rtol=0)


def test_images_read_after_the_start_up_check_are_refused_even_from_the_token_cache(tmp_path, monkeypatch):
    """Without the check, Qwen would get the positions of text for them."""
    monkeypatch.setattr("padless.data.load.SMALL_BYTES", 0)
    monkeypatch.setattr("padless.data.loader.MIN_EXAMPLES", 8)
    lab, row = VisionLab(tmp_path, "qwen3_vl"), {"prompt": "Which?", "completion": "red"}
    write_rows(lab.rows, [row] * 40 + [row | {"prompt": [{"role": "user", "content": [IMAGE_PART]}]}])
    settings = "sampler=sequential", "data.eval_path=null"

    def configure(*overrides):
        return load_bundled("sft").configure(lab.command("sft", tmp_path / "run", *settings, *overrides)[2:])

    cfg, spec, *_ = configure("train.max_steps=null", "train.epochs=1")
    assert prepare_job(cfg, spec).has_images, "which also fills the cache"
    with pytest.raises(UserError, match="did not cover images"), build_run(*configure()) as run:
        run.policy.score(Batch.of_examples(run.dataset[-1:]))


def test_a_tower_that_is_to_be_trained_on_an_environment_without_images_gets_one_warning(tmp_path):
    lab, env = VisionLab(tmp_path, "idefics3"), tmp_path / "env.py"
    write_rows(lab.rows, [{"prompt": "Which?"}])
    env.write_text(TEXT_ENVIRONMENT)
    settings = "env=text", f"env.path={env}", "train.batch_size=1", "eval.max_examples=0"
    output = lab.run("grpo", tmp_path / "run", *TRAIN_VISION, *settings).stdout
    assert output.count("had no images") == 1


def test_training_the_tower_needs_one(lab, tmp_path):
    assert "is text-only" in lab.run("sft", tmp_path / "run", *TRAIN_VISION, fails=True).stderr

"""Trains a tiny checkpoint of one family with the real recipes, and checks the results against the oracle."""

import json
import multiprocessing
import os
import re
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import peft
import torch
from safetensors.torch import load_file

from padless.selftest import oracle
from tests.families.shrinking import auto_class, tiny_family
from tests.recipes import forked
from tests.recipes.lab import RANK, ROOT, lines, write_rows
from tests.tiny import tiny_tokenizer

PASSED, REFUSED, NOT_BUILT, FAILED = "passed", "refused with a reason", "could not be built", "FAILED"
# Two rows share a prompt, all are longer than the tiny models' windows, and they take two microbatches.
ROWS = [
    {"prompt": "Which city does this note mention?", "completion": "It mentions Oslo, in Norway."},
    {"prompt": "Which city does this note mention?", "completion": "None."},
    {"prompt": "Say hi", "completion": "Hi there, and good day!"},
]
STEP = ["train.batch_size=3", "train.max_steps=1", "train.precision=fp32", "microbatch.max_tokens=90"]
# Adam's first step is then `-gradient / (|gradient| + 1)`, so the export shows each weight's gradient.
ADAM = ["optimizer.lr=1", "optimizer.eps=1", "optimizer.weight_decay=0", "train.max_grad_norm=null"]
QUICK = ["scheduler=constant", "scheduler.warmup_ratio=0"]
GENERATING = ["reward=f1", "rollout.max_new_tokens=4", "rollout.group_size=2", "loss.beta=0.1"]
STAGES = ("in full", "under LoRA", "generating in bf16")  # the second needs the first
TOLERANCE = 1e-3
# Multi-dimensional tensors that are no linear map or that peft cannot adapt. See docs/reference/lora.md.
NO_PROJECTION = "|".join(
    [
        r".*(bias|norm\.(weight|scale)|A_log|\.D|time_mix_\w+|static_weight)",
        r".*(_hc\.fn|hc_fn|_input\.query|\.(rel_logits_proj|relative_position_bias)\.proj|_gate_weight)",
        r".*(\.dt_proj\.weight|_proj_weight|router\.classifier\.weight|_adapter_list\..*)",
        r".*\.mixer\.out_proj\.weight|.*\.mamba\.out_proj\.weight|.*\.shared_transf(ormer)?\..*",
    ]
)


class Outcome(NamedTuple):
    family: str
    verdict: str
    detail: str  # the layout that it trained in, or else the reason


class Refused(Exception):
    pass


def check_family(family, folder, stages=STAGES):
    try:
        source = Source(family, folder)
    except Exception as error:
        return Outcome(family, NOT_BUILT, _in_a_line(error))
    checks = {
        "in full": source.check_full_training,
        "under LoRA": source.check_lora,
        "generating in bf16": source.check_generation_in_bf16,
    }
    for stage in stages:
        try:
            checks[stage]()
        except Refused as refusal:
            return Outcome(family, REFUSED, f"{stage}: {refusal}")
        except Exception as error:
            return Outcome(family, FAILED, f"{stage}: {_in_a_line(error)}")
    return Outcome(family, PASSED, source.layout)


class Source:
    """A family's checkpoint, and the oracle's loss and gradients on it."""

    def __init__(self, family, folder):
        self.auto, self.folder, self.path = auto_class(family), folder, folder / "source"
        tiny_family(family).save_pretrained(self.path)
        (tokenizer := tiny_tokenizer()).save_pretrained(self.path)
        self.rows = write_rows(folder / "rows.jsonl", ROWS)
        self.sequences = [_sequence(tokenizer, **row) for row in ROWS]
        self.stock = self.open(self.path)

    def open(self, path):
        model, found = self.auto.from_pretrained(path, attn_implementation="eager", output_loading_info=True)
        assert not found["missing_keys"], (
            f"transformers finds no {min(found['missing_keys'])} in {path.name}/"
        )
        return model.requires_grad_(True)

    def check_full_training(self):
        run = self.train("full")
        self.loss = oracle.sft(self.stock, self.sequences)
        self.loss.backward()
        _require_equal(lines(run)[-1]["train/loss"], self.loss.item(), "the loss and the oracle's")
        trained = self.exported(run).state_dict()
        steps = {name: -p.grad / (p.grad.abs() + 1) for name, p in self.weights() if p.grad is not None}
        floor = max(step.norm() for step in steps.values()) / 100
        for name, before in self.weights():
            step = steps.get(name, torch.zeros(()))
            error = (trained[name] - before - step).norm() / (step.norm() + floor)
            assert error < TOLERANCE, f"the gradient of {name} is {error:.2g} off the oracle's"

    def check_lora(self):
        run = self.train(
            "lora", "lora=default", "lora.rank=2", f"lora.alpha={self.alpha()}", f"data.eval_path={self.rows}"
        )
        last, merged = lines(run)[-1], self.exported(run)
        _require_equal(last["train/loss"], self.loss.item(), "the loss and the oracle's")
        trained = merged.state_dict()
        frozen = {re.sub(r"\d+", "N", n) for n, before in self.matrices() if trained[n].equal(before)}
        assert not frozen, f"no adapter trained {', '.join(sorted(frozen))}"
        before, after = self.logprobs(self.stock), self.logprobs(merged)
        assert (after - before).abs().max() > 3 * TOLERANCE, "the step is too small to judge by"
        _require_equal(-after.mean(), last["eval/loss"], "the losses of model/ and of the trained model")
        error = (
            (self.logprobs(peft.PeftModel.from_pretrained(self.stock, run / "adapter")) - after).abs().max()
        )
        assert error < TOLERANCE / 10, f"adapter/ under peft gives log-probs {error:.2g} off those of model/"

    def check_generation_in_bf16(self):
        """Check only that GRPO runs in bf16, a GPU's default. The start-up checks judge the decoder."""
        run = self.train("grpo", *GENERATING, "train.precision=bf16", recipe="grpo")
        assert np.isfinite(lines(run)[-1]["train/grad_norm"]), "the gradient is not finite"

    def alpha(self):
        """Return a `lora.alpha` that gives a visible step, even in a family with small gradients."""
        norm = torch.nn.utils.get_total_norm([weight.grad for _, weight in self.matrices()])
        return round(4 / float(norm.clamp(0.001, 1)), 1)

    @torch.no_grad()
    def logprobs(self, model):
        return torch.cat([oracle.logprobs(model, sequence) for sequence in self.sequences])

    def weights(self):
        return self.stock.named_parameters()

    def matrices(self):
        """Yield the matrices that get a gradient from text, except embeddings, the head and convolutions."""
        head, others = self.stock.get_output_embeddings(), torch.nn.Embedding | torch.nn.Conv1d
        for name, weight in self.weights():
            owner = self.stock.get_submodule(name.rpartition(".")[0])
            is_matrix = weight.ndim > 1 and owner is not head and not isinstance(owner, others)
            if (
                is_matrix
                and not re.fullmatch(NO_PROJECTION, name)
                and weight.grad is not None
                and weight.grad.abs().max() > 1e-6
            ):
                yield name, weight

    def exported(self, run):
        """Load a run's `model/`, after checking that it has the source's class and keys."""
        ours, theirs = (json.loads((path / "config.json").read_text()) for path in (run / "model", self.path))
        for key in ("architectures", "model_type"):
            assert ours[key] == theirs[key], f"the export is a {ours[key]}, and the source a {theirs[key]}"
        unlike = _keys(run / "model") ^ _keys(self.path)
        assert not unlike, (
            f"{len(unlike)} keys are in only one of the export and the source, as {min(unlike)}"
        )
        return self.open(run / "model")

    def train(self, name, *overrides, recipe="sft"):
        """Run a recipe in a fork of this process, which has imported the family's code already."""
        run, output = self.folder / name, self.folder / f"{name}.txt"
        output.touch()
        given = [
            f"model.name_or_path={self.path}",
            "data=file",
            f"data.path={self.rows}",
            *STEP,
            *ADAM,
            *QUICK,
        ]
        command = [str(RANK), str(ROOT / f"recipes/{recipe}.py"), *given, *overrides, f"hydra.run.dir={run}"]
        arguments = command, self.folder, dict(os.environ), [os.devnull, output]
        process = multiprocessing.get_context("fork").Process(target=forked.main, args=arguments)
        process.start()
        process.join()
        if not process.exitcode:
            self.layout = json.loads((run / "run.json").read_text())["layout"]
            return run
        text = output.read_text().replace(str(self.path), "<the model>")
        reason = text.strip().splitlines()[-1].removeprefix("Error: ")
        has_trained = (run / "metrics.jsonl").exists() and "train/loss" in (run / "metrics.jsonl").read_text()
        assert "Traceback" not in text and not has_trained, f"the run failed: {reason}"
        raise Refused(reason)


def _sequence(tokenizer, prompt, completion):
    asked = tokenizer.encode(f"<|start|>user\n{prompt}<|end|>\n<|start|>assistant\n")
    tokens = np.array(asked + tokenizer.encode(f"{completion}<|end|>"))
    return SimpleNamespace(tokens=tokens, prompt_length=len(asked), loss_mask=None)


def _keys(folder):
    return {key for file in folder.glob("*.safetensors") for key in load_file(file)}


def _require_equal(first, second, what):
    assert abs(first - second) < TOLERANCE / 20, f"{what} are {first:.5f} and {second:.5f}"


def _in_a_line(error):
    text = " ".join(str(error).split())[:300]
    return text if isinstance(error, AssertionError) else f"{type(error).__name__}: {text}"

"""What the stand-in computes with: an unmodified transformers model, and perhaps a LoRA adapter on it."""

import copy
import json
from contextlib import ExitStack
from dataclasses import dataclass
from inspect import signature
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText


def load_model(folder, replacing=None, needs_all=False):
    """A reload keeps the first config, and whatever weights the folder lacks, unless it `needs_all`.

    So does vLLM's, unless it lacks a part of a fused layer, such as q_proj alone: that spoils the layer.
    """
    if not (files := list(Path(folder).glob("*.safetensors"))):
        raise RuntimeError(f"Cannot find any model weights with `{folder}`")
    if not replacing:
        sees_images = AutoConfig.from_pretrained(folder).model_type == "idefics3"
        loader = AutoModelForImageTextToText if sees_images else AutoModelForCausalLM
        return loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    # Not from_pretrained, which patches globals, and so breaks the process if two threads are in it.
    model = copy.deepcopy(replacing)
    tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
    if unknown := model.load_state_dict(tensors, strict=False).unexpected_keys:
        raise ValueError(f"There is no module or parameter named {unknown[0]!r}")
    if needs_all and (missing := dict(model.named_parameters()).keys() - tensors.keys()):
        raise RuntimeError(f"direct reload: the update did not load {len(missing)} parameters")
    return model


class Adapter:
    """Reads PEFT's files without PEFT, which would draw from the test's random numbers."""

    def __init__(self, path, max_rank):
        config = json.loads((Path(path) / "adapter_config.json").read_text())
        rank = config["r"]
        if rank > max_rank:
            raise ValueError(f"LoRA rank {rank} is greater than max_lora_rank {max_rank}.")
        for key in ("use_dora", "modules_to_save"):
            if config.get(key):
                raise ValueError(f"vLLM does not support {key}.")
        self.path, self.factors = path, {}
        self.scale = config["lora_alpha"] / (rank**0.5 if config.get("use_rslora") else rank)
        for key, tensor in load_file(Path(path) / "adapter_model.safetensors").items():
            module, _, factor = key.removeprefix("base_model.model.").partition(".lora_")
            if factor:
                self.factors.setdefault(module, {})[factor] = tensor.float().clone()

    def attach(self, model, name):
        factors = self.factors[name]

        def add(_, inputs, output):
            if "embedding_A" in factors:
                return output + self.scale * factors["embedding_A"].T[inputs[0]] @ factors["embedding_B"].T
            return output + self.scale * inputs[0] @ factors["A.weight"].T @ factors["B.weight"].T

        return model.get_submodule(name).register_forward_hook(add)


@dataclass(frozen=True)
class Weights:
    model: torch.nn.Module
    adapter: Adapter | None

    @torch.inference_mode()
    def forward(self, ids, cache=None, embeddings=None):
        """Return the logits, `[tokens, vocabulary]`, and the KV cache for the next call."""
        with ExitStack() as hooks:
            if self.adapter:
                for name in self.adapter.factors:
                    hooks.enter_context(self.adapter.attach(self.model, name))
            name = "cache" if "cache" in signature(self.model.forward).parameters else "past_key_values"
            inputs = (
                {"input_ids": torch.tensor([ids])} if embeddings is None else {"inputs_embeds": embeddings}
            )
            output = self.model(**inputs, use_cache=True, **{name: cache})
        return output.logits[0], output[name]

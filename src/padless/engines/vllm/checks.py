"""Checks that a vLLM server samples from the distribution that training scores, and follows weight updates.

Each error names the server flag to change.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, linear_regression
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from padless.batch import Sequence
from padless.chat.images import ChatImages
from padless.chat.tokenizer import ChatTokenizer
from padless.engines.vllm.client import RequestRefused, VllmClient
from padless.errors import UserError
from padless.images.decode import encode_image
from padless.images.identity import marker
from padless.model.fsdp import ParallelModel, local_shard
from padless.model.heads import Policy
from padless.model.identity import ModelIdentity
from padless.model.lora.adapted_tensors import lora_factors, named_adapted_tensors

PROBE_TEXT = (
    "The ferry leaves at seven, so the baker loads her crates while it is still dark. She counts forty "
    "loaves, writes the number on her wrist, and asks the captain whether the fog will lift before noon. "
    "He says that it always does, which both of them know to be untrue."
)
IMAGE_PROBE_TEXT = "On a white strip, a red square on the left, a green bar, and a blue circle on the right."
PROBE_TOKENS = 64
VISIBLE_CHANGE = 0.02  # a change in the mean log-prob that rounding the weights cannot hide entirely
DEFAULT_MAX_STOP_STRINGS = 4  # vLLM's limit
NUM_SAMPLE_IDS = 128

# For `perturb_weights`. The bit flip and the noise each move SmolLM2-135M's log-probs by about 1 nat.
FLIPPED_BIT = 1 << 20  # of an fp32 mantissa: 6 to 12% of the value, up or down, which bf16 keeps
RELATIVE_NOISE = 0.1  # added by an adapter or by token rows, relative to the RMS of the base weights
ZERO_INIT_NOISE = 0.02  # for any other tensor of zeros


@dataclass(frozen=True)
class ServerRequirements:
    """What a vLLM server must match to serve a run: the base model, context length and tokenizer."""

    model: str
    commit: str | None  # of a model from the Hub
    digest: str  # of its weights
    max_length: int
    stop_ids: list[int]
    stop_strings: list[str]
    probe: list[int]  # token ids that both the trainer and the server score
    sample_ids: list[int]  # evenly spaced over the vocabulary
    decode: Callable[[list[int]], str]  # the run's tokenizer
    images: ChatImages
    image_probe: Sequence | None = None  # scored after `probe`, if the updates include the vision tower

    @classmethod
    def from_model(
        cls,
        model: ModelIdentity,
        max_length: int,
        chat: ChatTokenizer,
        stop_strings: list[str],
        vocab_size: int,
    ) -> "ServerRequirements":
        """Build the requirements for a base model whose embedding has `vocab_size` rows."""
        ids = [token for token in chat.encode([chat.bos + PROBE_TEXT])[0] if token < vocab_size]
        evenly = np.linspace(0, min(vocab_size, len(chat.tokenizer)) - 1, NUM_SAMPLE_IDS, dtype=int)
        sample_ids = sorted(set(evenly.tolist()))
        probe = ids[: max(2, min(PROBE_TOKENS, max_length - 1))]
        name, commit, digest = model["name_or_path"], model["revision"], model["weights"][:12]
        stop_ids = sorted(chat.stop_ids)
        return cls(
            name,
            commit,
            digest,
            max_length,
            stop_ids,
            stop_strings,
            probe,
            sample_ids,
            chat.decode,
            chat.images,
        )

    def is_named_by(self, root: str) -> bool:
        """Return whether `root`, the model path that a vLLM server reports, names the run's base model."""
        return self.model in (root, str(Path(root).resolve())) or Path(root).name == self.commit


@dataclass(frozen=True)
class ProbeLogprobs:
    """The log-probs of the test text `PROBE_TEXT`, as the trainer and the vLLM server computed them."""

    trainer: list[float]
    server: list[float]

    @property
    def gap(self) -> float:
        """The mean absolute difference between the trainer's and the server's log-probs per token."""
        return _mean_gap(self.trainer, self.server)

    def server_unchanged_since(self, before: "ProbeLogprobs", is_trial: bool) -> bool:
        """Return whether the trainer's log-probs have changed since `before`, but the server's have not.

        That reveals a missed weight update even if it is smaller than the usual rounding gap between trainer
        and server. With `is_trial`, the weights were perturbed on purpose, and the server's log-probs must
        have moved at least a quarter as far as the trainer's.
        """
        trainer_change = _mean_gap(self.trainer, before.trainer)
        server_change = _mean_gap(self.server, before.server)
        if is_trial:
            return server_change < trainer_change / 4
        return server_change == 0 and trainer_change > max(VISIBLE_CHANGE, 2 * before.gap)


async def check_server(server: VllmClient, requirements: ServerRequirements) -> None:
    """Check an unpaused server's context length, tokenizer, stop-string limit and sampling settings."""
    subject = f"The vLLM server at {server.url}"
    allowed, needed = (await server.model_card())["max_model_len"], requirements.max_length
    if allowed < needed:
        raise UserError(
            f"{subject} accepts at most {allowed:,} tokens, but this run's sequences can reach {needed:,}. "
            f"Start it with --max-model-len {needed}, or lower data.max_length."
        )
    await _check_tokenizer(server, requirements)
    if (count := len(requirements.stop_strings)) > DEFAULT_MAX_STOP_STRINGS:
        try:
            await server.next_token(requirements.probe, stop=requirements.stop_strings)
        except RequestRefused:
            raise UserError(
                f"{subject} refuses {count} stop strings. Start it with VLLM_MAX_STOP_STRINGS={count}."
            ) from None
    at_one, at_two = [await _next_logprobs(server, requirements, temperature) for temperature in (1.0, 2.0)]
    if min(*at_one, *at_two) <= -9999:
        raise UserError(
            f"{subject} filters out some tokens (as top-k or top-p would) even when a request turns that "
            "off. Start it with --generation-config vllm and no --logits-processors, and use no proxy that "
            "adds such settings."
        )
    # Doubling the temperature should halve the differences between log-probs. If they stay the same, the
    # server reports log-probs from before the temperature is applied.
    is_raw = max(at_one) > min(at_one) and linear_regression(at_one, at_two).slope > 0.75
    if is_raw or np.exp(at_two).sum() > 1.01:  # logits would sum to more than 1
        raise UserError(
            f"{subject} does not report log-probs with the sampling temperature applied. Start it with "
            "--logprobs-mode processed_logprobs."
        )


def build_image_probe(chat: ChatTokenizer, max_length: int) -> Sequence | None:
    """Return a prompt with a drawing and a reply that describes it, or None if `max_length` is too short."""
    draw = ImageDraw.Draw(image := Image.new("RGB", (192, 64), "white"))  # a wide image has few tiles
    draw.rectangle((8, 8, 56, 56), "red")
    draw.rectangle((88, 20, 104, 63), "green")
    draw.ellipse((136, 8, 184, 56), "blue")
    question = {
        "role": "user",
        "content": marker(chat.images.store.add(encode_image(image))) + "Describe it.",
    }
    prompt, reply = chat.encode([chat.render([question], generate=True), IMAGE_PROBE_TEXT])
    tokens = np.array([*prompt, *reply][: max_length - 1], np.int64)
    return Sequence(tokens, len(prompt), temperature=1.0) if len(tokens) > len(prompt) else None


def _mean_gap(first: list[float], second: list[float]) -> float:
    return fmean(abs(one - other) for one, other in zip(first, second, strict=True))


async def _check_tokenizer(server: VllmClient, requirements: ServerRequirements) -> None:
    """Check that the server decodes token ids to the same text as the run's tokenizer.

    That matters because it is the server that looks for stop strings in the text.
    """
    text = ""
    with suppress(RequestRefused):
        text = await server.detokenize(requirements.sample_ids)
    # Spaces are ignored, because tokenizers clean them up differently.
    if "".join(text.split()) != "".join(requirements.decode(requirements.sample_ids).split()):
        raise UserError(
            f"The vLLM server at {server.url} has a different tokenizer from {requirements.model}. Start it "
            "with the --tokenizer of the run's model, and without --skip-tokenizer-init."
        )


async def _next_logprobs(
    server: VllmClient, requirements: ServerRequirements, temperature: float
) -> list[float]:
    """Return the server's next-token log-probs after a test text, for a fixed sample of the vocabulary."""
    ids = requirements.sample_ids
    options: dict[str, Any] = {"logprobs": 0, "logprob_token_ids": ids, "return_tokens_as_token_ids": True}
    choice = await server.next_token(requirements.probe, temperature=temperature, **options)
    return [choice["logprobs"]["top_logprobs"][0][f"token_id:{token}"] for token in ids]


@contextmanager
def perturb_weights(weights: ParallelModel[Policy], kind: str | None = None) -> Iterator[None]:
    """Change every trained tensor temporarily, to test that a server really loads the weights it is sent.

    With `kind`, such as `q_proj`, only the adapters on those layers change. Most tensors have one bit of each
    value flipped and flipped back, which needs no copy. Tensors that start at zero get noise, and are
    restored from a copy. Both restore the weights bit for bit. All ranks must call it.
    """
    weights.release()
    noise_stds, generator = _noise_stds(weights, kind), torch.Generator().manual_seed(0)
    with ExitStack() as undo:
        undo.callback(weights.refresh)
        undo.callback(weights.release)
        for number, (name, master) in enumerate(weights.masters.items()):
            if kind and _layer_kind(name) != kind:
                continue
            values = local_shard(master.detach())
            if name in noise_stds or not values.any():
                undo.callback(values.copy_, values.to("cpu", copy=True))
                noise = torch.randn(values.shape, generator=generator.manual_seed(number))
                values.add_(noise.to(values.device), alpha=noise_stds.get(name, ZERO_INIT_NOISE))
            else:
                bits = values.view(torch.int32).bitwise_xor_(FLIPPED_BIT)
                undo.callback(bits.bitwise_xor_, FLIPPED_BIT)
        weights.refresh()
        yield


def adapted_layer_kinds(weights: ParallelModel[Policy]) -> list[str]:
    """Return the kinds of layer that LoRA trains, such as `q_proj`."""
    return sorted(set(map(_layer_kind, weights.masters)))


def _layer_kind(name: str) -> str:
    return name.partition(".lora_")[0].rpartition(".")[2]


def _noise_stds(weights: ParallelModel[Policy], kind: str | None) -> dict[str, float]:
    """Return, by name, the standard deviation of the noise to add to each zero-initialised LoRA tensor.

    To test that vLLM loads the weights that it is sent, `perturb_weights` changes them temporarily, mostly by
    flipping a mantissa bit. That has no visible effect on tensors at or near zero: LoRA's zero-initialised
    matrices and the offsets of trained embedding rows. So those get random noise instead.
    """
    names = {id(parameter): name for name, parameter in weights.module.named_parameters()}
    noise_stds = {}
    for adapted in named_adapted_tensors(weights.module.model):
        if adapted.rows:
            noise_stds[names[id(adapted.rows.delta)]] = RELATIVE_NOISE * _rms(weights, adapted.tensor)
        for adapter in adapted.adapters:
            random_factor, zero_factor, *_ = lora_factors(adapter).values()
            if adapter.lora_embedding_A:
                random_factor, zero_factor = zero_factor, random_factor
            if kind and _layer_kind(names[id(zero_factor)]) != kind:
                continue
            gain = adapter.scaling["default"] * adapter.r["default"] ** 0.5 * _rms(weights, random_factor)
            base = adapted.nf4_layer.weight if adapted.nf4_layer else adapted.tensor
            noise_stds[names[id(zero_factor)]] = RELATIVE_NOISE * _rms(weights, base) / gain
    return noise_stds


def _rms(weights: ParallelModel[Policy], tensor: Tensor) -> float:
    """Return a tensor's root mean square, whether it is sharded or replicated. All ranks must call it."""
    values = local_shard(tensor.detach())
    norm = torch.linalg.vector_norm(values, dtype=torch.float32).item()
    squares, count = weights.ranks.sum(torch.tensor([norm**2, values.numel()], dtype=torch.float64)).tolist()
    return (squares / count) ** 0.5

"""Whether a server samples from the distribution that training scores. Errors name the flag to change."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, linear_regression

import numpy as np
import torch
from torch import Tensor

from padless.chat import ChatTokenizer
from padless.engines.vllm.client import RequestRefused, VllmClient
from padless.errors import UserError
from padless.model.heads import Policy
from padless.model.identity import ModelIdentity
from padless.model.lora.adapted_tensors import lora_factors, named_adapted_tensors
from padless.parallel.fsdp import ParallelModel, local_shard

TEXT = (
    "The ferry leaves at seven, so the baker loads her crates while it is still dark. She counts forty "
    "loaves, writes the number on her wrist, and asks the captain whether the fog will lift before noon. "
    "He says that it always does, which both of them know to be untrue."
)
PROBE_TOKENS = 64
VISIBLE = 0.02  # a change in the mean log-prob that no rounding of the weights swallows whole
STOP_STRINGS = 4  # that vLLM takes by default
SPREAD = 128  # ids from all over the vocabulary


@dataclass(frozen=True)
class ServerRequirements:
    """What a run needs of a server, whatever weights it holds."""

    model: str
    commit: str | None  # on the Hub
    digest: str  # of its weights
    context: int
    stop_ids: list[int]
    stop: list[str]
    probe: list[int]  # a text that both sides score
    spread: list[int]
    spread_text: str

    @classmethod
    def of(
        cls, model: ModelIdentity, context: int, chat: ChatTokenizer, stop: list[str], vocabulary: int
    ) -> "ServerRequirements":
        """`vocabulary` is the number of the model's embeddings."""
        ids = [token for token in chat.encode([chat.bos + TEXT])[0] if token < vocabulary]
        evenly = np.linspace(0, min(vocabulary, len(chat.tokenizer)) - 1, SPREAD, dtype=int)
        spread = sorted(set(evenly.tolist()))
        probe = ids[: max(2, min(PROBE_TOKENS, context - 1))]
        name, digest = model["name_or_path"], model["weights"][:12]
        return cls(
            name,
            model["revision"],
            digest,
            context,
            sorted(chat.stop_ids),
            stop,
            probe,
            spread,
            chat.decode(spread),
        )

    def is_named_by(self, root: str) -> bool:
        """A server names a model as it was given, or by its snapshot in the Hub's cache."""
        return self.model in (root, str(Path(root).resolve())) or Path(root).name == self.commit


@dataclass(frozen=True)
class ProbeLogprobs:
    """The probe's log-probs on both sides."""

    trainer: list[float]
    server: list[float]

    @property
    def gap(self) -> float:
        return _mean_gap(self.trainer, self.server)

    def stood_still_since(self, before: "ProbeLogprobs", is_trial: bool) -> bool:
        """Each side is compared with itself, which shows what the rounding between the two would hide."""
        ours, theirs = _mean_gap(self.trainer, before.trainer), _mean_gap(self.server, before.server)
        if is_trial:
            return theirs < ours / 4
        return theirs == 0 and ours > max(VISIBLE, 2 * before.gap)


async def check_server(server: VllmClient, expected: ServerRequirements) -> None:
    """The server must not be paused."""
    start = f"The vLLM server at {server.url}"
    if (context := (await server.model())["max_model_len"]) < expected.context:
        raise UserError(
            f"{start} takes {context:,} tokens, and this run's sequences can reach {expected.context:,}. "
            f"Start it with --max-model-len {expected.context}, or lower data.max_length."
        )
    await _check_tokenizer(server, expected)
    if (count := len(expected.stop)) > STOP_STRINGS:
        try:
            await server.next_token(expected.probe, stop=expected.stop)
        except RequestRefused:
            raise UserError(
                f"{start} refuses {count} stop strings. Give it VLLM_MAX_STOP_STRINGS={count}."
            ) from None
    warm, hot = [await _next_logprobs(server, expected, temperature) for temperature in (1.0, 2.0)]
    if min(*warm, *hot) <= -9999:
        raise UserError(
            f"{start} never samples some tokens, as under top-k or top-p, whatever a request says. Start "
            "it with --generation-config vllm and no --logits-processors, and with no proxy that adds those."
        )
    # Twice the temperature halves the differences between log-probs. Raw ones stay as they were.
    is_raw = max(warm) > min(warm) and linear_regression(warm, hot).slope > 0.75
    if is_raw or np.exp(hot).sum() > 1.01:  # the second is what logits would give
        raise UserError(
            f"{start} does not report the log-probs that it samples with at a temperature. "
            "Start it with --logprobs-mode processed_logprobs."
        )


async def score_probe(server: VllmClient, probe: list[int], adapter: bool) -> list[float]:
    """The log-prob of each token but the first, at temperature 1. It may queue, so it has no time limit."""
    scored = (await server.next_token(probe, adapter, limited=False, prompt_logprobs=0))["prompt_logprobs"]
    return [place[str(token)]["logprob"] for token, place in zip(probe[1:], scored[1:], strict=True)]


def _mean_gap(first: list[float], second: list[float]) -> float:
    return fmean(abs(one - other) for one, other in zip(first, second, strict=True))


async def _check_tokenizer(server: VllmClient, expected: ServerRequirements) -> None:
    """Only ids travel, but it is the server that looks for stop strings."""
    text = ""
    with suppress(RequestRefused):
        text = await server.decode(expected.spread)
    if "".join(text.split()) != "".join(expected.spread_text.split()):  # tokenizers tidy spaces differently
        raise UserError(
            f"The vLLM server at {server.url} has another tokenizer than {expected.model}. "
            "Give it the --tokenizer of the run's model, and no --skip-tokenizer-init."
        )


async def _next_logprobs(server: VllmClient, expected: ServerRequirements, temperature: float) -> list[float]:
    options = {"logprobs": 0, "logprob_token_ids": expected.spread, "return_tokens_as_token_ids": True}
    choice = await server.next_token(
        expected.probe, adapter=False, limited=True, temperature=temperature, **options
    )
    return [choice["logprobs"]["top_logprobs"][0][f"token_id:{token}"] for token in expected.spread]


# MERGED: A brief change to every trained tensor, to see that a server follows the weights that it is sent.

# Either change moves SmolLM2-135M's log-probs by about 1 nat.
FLIPPED_BIT = 1 << 20  # of an fp32 mantissa: 6 to 12% of the value, up or down, which bf16 keeps
ADDED = 0.1  # by an adapter or by token rows, as a share of the size of the weights that they are added to
FROM_ZERO = 0.02


@contextmanager
def perturb_weights(weights: ParallelModel[Policy], kind: str | None = None) -> Iterator[None]:
    """Collective. Afterwards the weights are bit for bit what they were. `kind` is one of `adapted_kinds`.

    A flipped bit is flipped back. The only copies are of tensors that start at zero, which need noise.
    """
    weights.release()
    spreads, generator = _spreads(weights, kind), torch.Generator().manual_seed(0)
    with ExitStack() as undo:
        undo.callback(weights.refresh)
        undo.callback(weights.release)
        for number, (name, master) in enumerate(weights.masters.items()):
            if kind and _kind(name) != kind:
                continue
            values = local_shard(master.detach())
            if name in spreads or not values.any():
                undo.callback(values.copy_, values.to("cpu", copy=True))
                noise = torch.randn(values.shape, generator=generator.manual_seed(number))
                values.add_(noise.to(values.device), alpha=spreads.get(name, FROM_ZERO))
            else:
                bits = values.view(torch.int32).bitwise_xor_(FLIPPED_BIT)
                undo.callback(bits.bitwise_xor_, FLIPPED_BIT)
        weights.refresh()
        yield


def adapted_kinds(weights: ParallelModel[Policy]) -> list[str]:
    """The names of the layers that LoRA trains, such as q_proj."""
    return sorted(set(map(_kind, weights.masters)))


def _kind(name: str) -> str:
    return name.partition(".lora_")[0].rpartition(".")[2]


def _spreads(weights: ParallelModel[Policy], kind: str | None) -> dict[str, float]:
    """The noise for token rows and for each adapter's zero factor, which are still small after a resume."""
    names = {id(parameter): name for name, parameter in weights.module.named_parameters()}
    spreads = {}
    for each in named_adapted_tensors(weights.module.model):
        if each.rows:
            spreads[names[id(each.rows.delta)]] = ADDED * _rms(weights, each.tensor)
        for adapter in each.adapters:
            drawn, zero = lora_factors(adapter).values()
            if adapter.lora_embedding_A:
                drawn, zero = zero, drawn
            if kind and _kind(names[id(zero)]) != kind:
                continue
            gain = adapter.scaling["default"] * adapter.r["default"] ** 0.5 * _rms(weights, drawn)
            base = each.nf4_layer.weight if each.nf4_layer else each.tensor
            spreads[names[id(zero)]] = ADDED * _rms(weights, base) / gain
    return spreads


def _rms(weights: ParallelModel[Policy], tensor: Tensor) -> float:
    """The root mean square. Replicas add to both sums alike, so the placement does not matter."""
    values = local_shard(tensor.detach())
    norm = torch.linalg.vector_norm(values, dtype=torch.float32).item()
    squares, count = weights.ranks.sum(torch.tensor([norm**2, values.numel()], dtype=torch.float64)).tolist()
    return (squares / count) ** 0.5

"""Whether a server samples from the distribution that training scores. Errors name the flag to change."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, linear_regression

import numpy as np

from padless.data import ChatTokenizer
from padless.errors import UserError
from padless.model.identity import Record
from padless.rollout.vllm.server import Refused, Server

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
class Expectations:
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
        cls, model: Record, context: int, chat: ChatTokenizer, stop: list[str], vocabulary: int
    ) -> "Expectations":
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
class Scores:
    """The probe's log-probs on both sides."""

    trainer: list[float]
    server: list[float]

    @property
    def gap(self) -> float:
        return _mean_gap(self.trainer, self.server)

    def stood_still_since(self, before: "Scores", is_trial: bool) -> bool:
        """Each side is compared with itself, which shows what the rounding between the two would hide."""
        ours, theirs = _mean_gap(self.trainer, before.trainer), _mean_gap(self.server, before.server)
        if is_trial:
            return theirs < ours / 4
        return theirs == 0 and ours > max(VISIBLE, 2 * before.gap)


async def check_server(server: Server, expected: Expectations) -> None:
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
        except Refused:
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


async def score(server: Server, probe: list[int], adapter: bool) -> list[float]:
    """The log-prob of each token but the first, at temperature 1. It may queue, so it has no time limit."""
    scored = (await server.next_token(probe, adapter, limited=False, prompt_logprobs=0))["prompt_logprobs"]
    return [place[str(token)]["logprob"] for token, place in zip(probe[1:], scored[1:], strict=True)]


def _mean_gap(first: list[float], second: list[float]) -> float:
    return fmean(abs(one - other) for one, other in zip(first, second, strict=True))


async def _check_tokenizer(server: Server, expected: Expectations) -> None:
    """Only ids travel, but it is the server that looks for stop strings."""
    text = ""
    with suppress(Refused):
        text = await server.decode(expected.spread)
    if "".join(text.split()) != "".join(expected.spread_text.split()):  # tokenizers tidy spaces differently
        raise UserError(
            f"The vLLM server at {server.url} has another tokenizer than {expected.model}. "
            "Give it the --tokenizer of the run's model, and no --skip-tokenizer-init."
        )


async def _next_logprobs(server: Server, expected: Expectations, temperature: float) -> list[float]:
    options = {"logprobs": 0, "logprob_token_ids": expected.spread, "return_tokens_as_token_ids": True}
    choice = await server.next_token(
        expected.probe, adapter=False, limited=True, temperature=temperature, **options
    )
    return [choice["logprobs"]["top_logprobs"][0][f"token_id:{token}"] for token in expected.spread]

"""Schemas of the `rollout` section (how completions are sampled) and `engine` (locally or on vLLM)."""

from dataclasses import dataclass, fields
from typing import Any
from urllib.parse import urlsplit

from padless.config.fields import Resume, choice, number, setting
from padless.errors import UserError


@dataclass
class EngineConfig:
    """The inference engine that generates completions."""

    name: str = choice(
        "local",
        "vllm",
        help="Where completions are generated: in the training processes, or on vLLM servers. Set it with "
        "`engine=`.",
    )
    url: Any = setting(
        None, help="The vLLM server's URL, or a list of several. Name each server, not a load balancer."
    )
    max_staleness: int = number(
        0, at_least=0, help="The number of steps by which generation on vLLM may run ahead of training."
    )
    transfer: str = choice(
        "auto",
        "folder",
        "nccl",
        help="How new weights reach vLLM: through a shared `folder`, or over `nccl`. `auto` uses shared "
        "memory where it can and a folder otherwise, and sends only the LoRA adapter if vLLM can take it.",
    )
    folder: str | None = setting(
        None,
        help="The folder where weights are written for vLLM, which must see it under the same path. null is "
        "shared memory or the run's folder, as `engine.transfer` decides.",
    )
    timeout: float = number(
        600.0,
        above=0,
        help="The seconds to wait for an unreachable or silent vLLM server before the run fails.",
    )
    concurrency: int = number(
        512, at_least=1, help="The most requests in flight on each rank, to all vLLM servers together."
    )
    max_logprob_gap: float | None = number(
        None,
        above=0,
        help="Stop if vLLM's and the trainer's log-probs differ by more than this on average per token. null "
        "is 0.01 in fp32 and 0.25 in bf16.",
    )

    @property
    def is_remote(self) -> bool:
        return self.name != "local"

    @property
    def urls(self) -> list[str]:
        """The servers' base URLs, without a trailing slash or the `/v1` that OpenAI clients need."""
        given = self.url if isinstance(self.url, list) else [self.url]
        return [str(url).rstrip("/").removesuffix("/v1") for url in given]

    def check(self) -> None:
        if not self.is_remote:
            for spec in fields(self):
                if getattr(self, spec.name) != spec.default:
                    raise UserError(f"engine.{spec.name} needs engine=vllm.")
            return
        if any("@" in url or "?" in url for url in self.urls):  # such a URL may hold a secret: never show it
            raise UserError(
                "engine.url is stored with the run, so it must hold no API key. Set VLLM_API_KEY."
            )
        if not self.urls or not all(map(is_address, self.urls)):
            raise UserError(
                f"engine.url must be like http://127.0.0.1:8000, or a list of such, not {self.url!r}."
            )
        if self.folder and self.transfer == "nccl":
            raise UserError("engine.transfer=nccl writes no weights, so it takes no engine.folder.")
        if len(set(self.urls)) < len(self.urls):
            raise UserError("engine.url names a server twice.")


def is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


@dataclass
class RolloutConfig:
    """How completions are sampled in training."""

    group_size: int = number(1, at_least=1, help="The number of completions sampled for each prompt.")
    temperature: float = number(
        1.0, above=0, help="The temperature for sampling, and for the log-probs that are trained."
    )
    max_new_tokens: int = number(
        256,
        at_least=1,
        help="The most tokens in one sampled reply. If you leave the default, and it cuts off most of the "
        "first step's replies in the middle of their reasoning, the run stops before any update and asks "
        "for a value.",
    )
    stop: list[str] = setting(
        [],
        help="Strings that end a completion. Like an EOS token, they are trained on and left out of the text "
        "that rewards see.",
    )
    cache_gib: float | None = number(
        None,
        above=0,
        resume=Resume.FREE,
        help="The GiB that `engine=local` may use for generation: the KV cache, recurrent layers' states "
        "and, on a CPU, a faster copy of the weights. null is 2 on a CPU, and on a GPU all free memory but "
        "6 GiB.",
    )
    forfeit: bool = setting(
        True,
        help="With an environment, penalise an episode that hits a length limit: its remaining turns are "
        "played with a placeholder reply, and it gets the lowest reward of the step. With false it keeps "
        "the reward that it had earned.",
    )

    def check(self) -> None:
        if "" in self.stop:
            raise UserError("rollout.stop cannot hold an empty string.")

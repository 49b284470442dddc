"""The `engine` group."""

from dataclasses import dataclass, field, fields
from typing import Any
from urllib.parse import urlsplit

from padless.config.fields import choice, number
from padless.errors import UserError


@dataclass
class EngineConfig:
    name: str = choice("local", "vllm")
    url: Any = None  # a server's, or a list of several
    max_staleness: int = number(0, at_least=0)  # steps by which generation may run ahead of training
    transfer: str = choice("auto", "folder", "nccl")  # auto: an adapter where vLLM can take it, else a folder
    folder: str | None = None  # where the servers read the weights; null: the run's folder
    timeout: float = number(600.0, above=0)  # seconds for which a server may be away or silent
    concurrency: int = number(512, at_least=1)  # requests in flight, on each rank
    max_logprob_gap: float | None = number(None, above=0)  # null suits train.precision

    @property
    def is_remote(self) -> bool:
        return self.name != "local"

    @property
    def urls(self) -> list[str]:
        """Without the `/v1` that OpenAI's clients want."""
        given = self.url if isinstance(self.url, list) else [self.url]
        return [str(url).rstrip("/").removesuffix("/v1") for url in given]

    def check(self) -> None:
        if not self.is_remote:
            if given := [each.name for each in fields(self) if getattr(self, each.name) != each.default]:
                raise UserError(f"engine.{given[0]} needs engine=vllm.")
            return
        if any("@" in url or "?" in url for url in self.urls):  # which is not shown, as it may hold a secret
            raise UserError("engine.url is stored with the run, so it takes no key. Set VLLM_API_KEY.")
        if not self.urls or not all(map(_is_address, self.urls)):
            raise UserError(
                f"engine.url must be like http://127.0.0.1:8000, or a list of such, not {self.url!r}."
            )
        if self.folder and self.transfer == "nccl":
            raise UserError("engine.transfer=nccl writes no weights, so it takes no engine.folder.")
        if len(set(self.urls)) < len(self.urls):
            raise UserError("engine.url names a server twice.")


def _is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


@dataclass
class RolloutConfig:
    group_size: int = number(1, at_least=1)
    temperature: float = number(1.0, above=0)
    max_new_tokens: int = number(256, at_least=1)
    stop: list[str] = field(default_factory=list)
    cache_gib: float | None = number(None, above=0)  # null: 2 on a CPU, half of what is free on a GPU
    forfeit: bool = True  # an episode that ends early gives up its turns, and gets the lowest reward

    def check(self) -> None:
        if "" in self.stop:
            raise UserError("rollout.stop cannot hold an empty string.")

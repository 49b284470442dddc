"""What a run writes in a server's `weight_version`. vLLM returns it with every token that it samples."""

import re
from dataclasses import dataclass

LOADING = -1


@dataclass(frozen=True)
class Label:
    model: str  # a digest of the weights that the run began with
    run: str
    version: int = LOADING
    changed: bool = False  # the server's own weights have been replaced, which an adapter does not do
    free: bool = False  # the run has ended, or another is asking whether it has

    def __str__(self) -> str:
        return (
            f"padless/{self.model}/{self.run}/{self.version}{'/changed' * self.changed}{'/free' * self.free}"
        )

    @classmethod
    def read(cls, text: str | None) -> "Label | None":
        """None for a server that no run has touched since it started."""
        match = re.fullmatch(r"padless/(\w+)/(\w+)/(-?\d+)(/changed)?(/free)?", text or "")
        return cls(match[1], match[2], int(match[3]), bool(match[4]), bool(match[5])) if match else None

    def version_in(self, text: str | None) -> int:
        """LOADING unless `text` names weights of this run's."""
        other = Label.read(text)
        return other.version if other and other.run == self.run else LOADING

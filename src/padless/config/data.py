"""The `data` and `sampler` groups."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from padless.config.fields import choice, number
from padless.errors import UserError

BUILT_IN_TASKS = ("cities", "drawers", "calculator")


@dataclass
class ColumnsConfig:
    prompt: str | None = None
    completion: str | None = None
    answer: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    messages: str | None = None
    text: str | None = None
    system: str | None = None
    tools: str | None = None
    input: str | None = None  # goes below the prompt
    history: str | None = None  # earlier turns
    label: str | None = None  # KTO learns from it; elsewhere, rows where it is false are left out
    margin: str | None = None  # by how much a reward model should prefer the chosen side


@dataclass
class DataConfig:
    source: str = choice(*BUILT_IN_TASKS, "file", "hub", "env", "mix")
    path: Any = None  # a file, a folder or a glob, or a list of them
    eval_path: Any = None
    encoding: str = "utf-8"  # of text files; UTF-16 and UTF-32 need not be named
    quoting: str = choice("auto", "csv", "none")  # whether a table's double quotes enclose cells or are text
    name: str | None = None  # on the Hub
    subset: str | None = None
    revision: str | None = None
    split: str | None = "train"  # of a Hub data set, or of a folder that holds several
    eval_split: str | None = None
    eval_fraction: float = number(0.0, at_least=0, below=1)  # of the training rows, held out
    columns: ColumnsConfig = field(default_factory=ColumnsConfig)
    ignore_columns: list[str] = field(default_factory=list)  # never shown to the model
    strict_columns: bool = True  # stop at an unused column that seems to matter, such as `context`
    max_length: int = number(2048, at_least=2)
    max_dropped: float = number(0.1, at_least=0)  # the share of rows that may be dropped
    chat_template: str = "auto"
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    system_prompt: str | None = None
    prompt_template: str | None = None
    size: int = number(120, at_least=1)  # training examples of a built-in task
    sources: dict[str, Any] = field(default_factory=dict)  # of a mix, by name: see `parts.py`
    # 1 in a run that began before sources were split together, a weight of 0 left the other sources' ratio
    # alone, and cut-off samples were left out. Such a run must go on with the rows and draws it began with.
    compat_version: int = number(2, at_least=1, below=3)

    def check(self) -> None:
        defaults = DataConfig()
        for key, sources in _KEY_SOURCES.items():
            if self.source not in sources and getattr(self, key) != getattr(defaults, key):
                if self.source == "mix":
                    raise UserError(f"In a mix, each source has its own {key}: data.sources.<name>.{key}.")
                raise UserError(f"data.{key} needs {' or '.join(f'data={source}' for source in sources)}.")
        for key in ("path", "eval_path"):
            if not all(
                isinstance(name, str | int | PathLike) and name != "" for name in as_list(getattr(self, key))
            ):
                raise UserError(f"data.{key} must be a file, a folder or a glob, or a list of them.")
        if self.source == "env" and self.prompt_template is not None:
            raise UserError("data=env has no columns for data.prompt_template. Write the prompt in reset.")
        if self.max_dropped > 1:
            raise UserError(f"data.max_dropped is a share from 0 to 1, not {self.max_dropped:g}.")
        if self.source == "file" and not (self.path or self.eval_path):
            raise UserError("data=file needs data.path, or data.eval_path to evaluate only.")
        if self.source == "hub" and not self.name:
            raise UserError("data=hub needs data.name, such as data.name=openai/gsm8k.")
        if self.eval_fraction and (self.eval_path or self.eval_split):
            raise UserError("data.eval_fraction cannot go with data.eval_path or data.eval_split.")
        if reserved := RESERVED_TEMPLATE_KWARGS & self.template_kwargs.keys():
            raise UserError(f"data.template_kwargs cannot set {min(reserved)}.")
        try:
            "".encode(self.encoding)
        except LookupError:
            raise UserError(f"data.encoding must be a text encoding, not {self.encoding!r}.") from None


def reads_key(source: str, key: str) -> bool:
    return source in _KEY_SOURCES.get(key, (source,))


def as_list(paths: Any) -> list[Any]:
    if not paths:
        return []
    return list(paths) if isinstance(paths, Sequence) and not isinstance(paths, str) else [paths]


# The sources that read each key. With another source it would be ignored, so it is refused.
_KEY_SOURCES = {
    "size": (*BUILT_IN_TASKS, "env"),
    "path": ("file",),
    "sources": ("mix",),
    "eval_fraction": ("file", "hub", "mix"),
    **dict.fromkeys(("name", "subset", "revision"), ("hub",)),
    **dict.fromkeys(
        ("eval_path", "encoding", "split", "eval_split", "columns", "ignore_columns"),
        ("file", "hub"),
    ),
}
# No source has its own.
RUN_WIDE_KEYS = ("max_length", "chat_template", "template_kwargs", "sources", "compat_version")
RESERVED_TEMPLATE_KWARGS = {
    "messages",
    "tokenize",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template",
}


@dataclass
class SamplerConfig:
    name: str = choice("shuffled", "sequential", "bucketed")
    seed: int = number(0, at_least=0)
    num_buckets: int | None = number(None, at_least=1)

    def check(self) -> None:
        if self.num_buckets is not None and self.name != "bucketed":
            raise UserError("sampler.num_buckets needs sampler=bucketed.")

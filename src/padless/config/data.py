"""Schemas of the `data` and `sampler` sections."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

from padless.config.fields import LocatedSection, Resume, choice, number, section, setting
from padless.errors import UserError

BUILT_IN_TASKS = ("cities", "drawers", "calculator", "shapes")
# Keys of `data` that have one value per run, so no entry of `data.sources` or `eval.sets` may set them.
RUN_WIDE_KEYS = (
    *("max_length", "chat_template", "template_kwargs", "sources", "compat_version"),
    *("image_kwargs", "fetch_images"),
)
RESERVED_TEMPLATE_KWARGS = {
    "messages",
    "tokenize",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template",
}
# For each key of `data`, the values of `data.source` that use it. Setting it with any other is an error.
_SOURCES_OF_KEY = {
    "size": (*BUILT_IN_TASKS, "env"),
    "path": ("file",),
    "sources": ("mix",),
    **dict.fromkeys(("eval_fraction", "image_folder"), ("file", "hub", "mix")),
    **dict.fromkeys(("name", "subset", "revision"), ("hub",)),
    **dict.fromkeys(
        ("eval_path", "encoding", "split", "eval_split", "columns", "ignore_columns"),
        ("file", "hub"),
    ),
}


@dataclass
class ColumnsConfig:
    """Which dataset column holds the prompt, the answer and so on. If null, the usual names are tried."""

    prompt: str | None = setting(None, help="The column that holds the prompt, as text or as messages.")
    completion: str | None = setting(None, help="The column that holds the reply to train on.")
    answer: str | None = setting(None, help="The column that holds the reference answer for rewards.")
    chosen: str | None = setting(None, help="The column that holds a pair's preferred reply.")
    rejected: str | None = setting(None, help="The column that holds a pair's rejected reply.")
    messages: str | None = setting(None, help="The column that holds a whole conversation.")
    text: str | None = setting(None, help="The column that holds plain text, used without a chat template.")
    system: str | None = setting(None, help="The column that holds the system prompt.")
    tools: str | None = setting(None, help="The column that holds the JSON schemas of the row's tools.")
    input: str | None = setting(None, help="A column whose text is put below the prompt, as in Alpaca.")
    history: str | None = setting(None, help="The column that holds the turns before the prompt.")
    images: str | None = setting(None, help="The column that holds the row's image, or a list of its images.")
    label: str | None = setting(
        None,
        help="The column that says whether the reply is good. KTO learns from it; other recipes leave out "
        "the rows where it is false.",
    )
    margin: str | None = setting(
        None, help="The column that says by how much a reward model should prefer the chosen reply."
    )


@dataclass
class DataConfig(LocatedSection):
    """Where the rows come from, and how they are turned into tokens."""

    USUAL_LOCATION = "data"

    source: str = choice(
        *BUILT_IN_TASKS,
        "file",
        "hub",
        "env",
        "mix",
        help="Where the rows come from: a built-in toy dataset (cities, drawers, calculator, shapes), "
        "local files, "
        "the Hub, an environment, or a mix of datasets. Set it with `data=`.",
    )
    path: Any = setting(None, help="The training data: a file, a folder or a glob, or a list of them.")
    eval_path: Any = setting(None, help="The held-out data, in the same forms as `data.path`.")
    encoding: str = setting(
        "utf-8", help="The encoding of text files. UTF-16 and UTF-32 are detected without it."
    )
    quoting: str = choice(
        "auto",
        "csv",
        "none",
        help="Whether double quotes in a CSV or TSV file enclose cells (`csv`) or are plain text (`none`).",
    )
    txt_format: str = choice(
        "auto",
        "text",
        "table",
        help="Whether a .txt file is one document of raw `text`, or a `table` with a header. `auto` looks "
        "for a header.",
    )
    name: str | None = setting(None, help="The dataset's name on the Hugging Face Hub.")
    subset: str | None = setting(None, help="The Hub dataset's configuration, such as `main` for GSM8K.")
    revision: str | None = setting(None, help="The Hub dataset's branch, tag or commit.")
    split: str | None = setting(
        "train", help="The split to train on, of a Hub dataset or of a folder that holds several."
    )
    eval_split: str | None = setting(None, help="The split to evaluate on.")
    eval_fraction: float = number(
        0.0, at_least=0, below=1, help="The share of the training rows to hold out for evaluation."
    )
    streaming: bool = setting(
        False,
        help="Download and tokenise only as much of the dataset as `train.max_steps` needs. It is then "
        "shuffled only within each `data.buffer_size` examples.",
    )
    buffer_size: int = number(
        10_000,
        at_least=1,
        help="With `data.streaming`, the number of consecutive examples that are shuffled together. "
        "`data.eval_fraction` is a share of the first that many.",
    )
    columns: ColumnsConfig = section(ColumnsConfig)
    ignore_columns: list[str] = setting([], help="Columns that are never shown to the model.")
    strict_columns: bool = setting(
        True,
        help="Stop with an error if the dataset has an unused column whose name suggests that it matters, "
        "such as `context`.",
    )
    max_length: int = number(
        2048,
        at_least=2,
        help="The most tokens in a sequence, prompt and reply together. Longer rows are dropped or split, "
        "never truncated. In RL, a prompt may have this many tokens minus `rollout.max_new_tokens`. It "
        "cannot change on a resume if the run has an environment.",
    )
    overlong: str = choice(
        "auto",
        "drop",
        "split",
        help="What happens to raw text over `data.max_length`: `drop` it, or `split` it into several "
        "examples. `auto` splits .txt documents, and drops the rows of a `text` column. Overlong rows of any "
        "other format are always dropped.",
    )
    max_dropped: float = number(
        0.1,
        at_least=0,
        help="The share of rows, from 0 to 1, that may be dropped as too long or unusable before the run "
        "stops with an error.",
    )
    chat_template: str = setting(
        "auto",
        help="`auto` is the model's chat template, `none` joins the turns as plain text, and `chatml_tools` "
        "is ChatML with tool calls. Any other value is the path of a Jinja file.",
    )
    template_kwargs: dict[str, Any] = setting(
        {}, help="Variables for the chat template, as in `+data.template_kwargs.enable_thinking=false`."
    )
    image_folder: str | None = setting(
        None, help="The folder that relative paths of images start from. null is the data file's own folder."
    )
    image_kwargs: dict[str, Any] = setting(
        {},
        help="Settings for the model's image processor, as in `+data.image_kwargs.do_image_splitting=false` "
        "or `+data.image_kwargs.max_pixels=262144`.",
    )
    fetch_images: bool = setting(
        False, help="Download the images that the data, an environment or an agent gives as http(s) URLs."
    )
    system_prompt: str | None = setting(None, help="The system message for rows that have none.")
    prompt_template: str | None = setting(
        None,
        help="A template that rewrites the first user turn. `{prompt}` stands for that turn's text, and "
        "`{topic}` for the column `topic`.",
    )
    size: int = number(
        120,
        at_least=1,
        help="The number of training rows to generate for a built-in toy dataset, or for `data=env`.",
    )
    sources: dict[str, Any] = setting(
        {},
        help="The datasets of `data=mix` by name, as in `+data.sources.math={path:math.csv,weight:2}`. Each "
        "takes the keys of `data`, a sampling `weight`, and its own `reward` and `env`. Changing a weight "
        "needs a new run. Its `reward` and `env` keys can change on resume if the top-level ones can.",
    )
    compat_version: int = number(
        2,
        at_least=1,
        below=3,
        resume=Resume.BRANCH,
        help="Leave this alone. It is 1 in runs begun by early releases, so that they resume with the same "
        "rows. Under 1, each dataset of a mix gets its held-out split separately, a weight of 0 gives the "
        "unweighted datasets equal shares, and a `samples.jsonl` used as data keeps its truncated replies.",
    )

    @property
    def window(self) -> int | None:
        """The number of examples of a streamed dataset that are shuffled together, or None for all."""
        return self.buffer_size if self.streaming else None

    def key(self, name: str) -> str:
        """Return a field's full config key for messages, such as `data.path` or `data.sources.math.path`."""
        key = super().key(name)
        if key.startswith("eval.") and name in ("eval_path", "eval_split"):  # typed as `path` and `split`
            return self.key(name.removeprefix("eval_"))
        return key

    def option(self, source: str) -> str:
        """Return what a user types to choose `source`: `data=hub`, or `source=hub` inside `data.sources`."""
        return f"data={source}" if self.key("source") == "data.source" else f"source={source}"

    def check(self) -> None:
        key, defaults = self.key, DataConfig()
        for name, sources in _SOURCES_OF_KEY.items():
            if self.source not in sources and getattr(self, name) != getattr(defaults, name):
                if self.source == "mix":
                    raise UserError(
                        f"With data=mix, set {name} for each dataset: data.sources.<name>.{name}."
                    )
                raise UserError(f"{key(name)} needs {' or '.join(map(self.option, sources))}.")
        for name in ("path", "eval_path"):
            paths = as_list(getattr(self, name))
            if not all(isinstance(path, str | int | PathLike) and path != "" for path in paths):
                raise UserError(f"{key(name)} must be a file, a folder or a glob, or a list of them.")
        if self.source == "env" and self.prompt_template is not None:
            raise UserError(
                f"{self.option('env')} has no columns for {key('prompt_template')}. "
                "Build the prompt in the environment's `reset` method instead."
            )
        if self.buffer_size != defaults.buffer_size and not self.streaming and self.source != "mix":
            raise UserError(f"{key('buffer_size')} needs {key('streaming')}=true.")
        if self.max_dropped > 1:
            raise UserError(f"{key('max_dropped')} is a share from 0 to 1, not {self.max_dropped:g}.")
        if self.source == "file" and not (self.path or self.eval_path):
            raise UserError(
                f"{self.option('file')} needs {key('path')}, or {key('eval_path')} to evaluate only."
            )
        if self.source == "hub" and not self.name:
            raise UserError(f"{self.option('hub')} needs {key('name')}, such as {key('name')}=openai/gsm8k.")
        if self.eval_fraction and (self.eval_path or self.eval_split):
            raise UserError(
                f"{key('eval_fraction')} cannot go with {key('eval_path')} or {key('eval_split')}."
            )
        if reserved := RESERVED_TEMPLATE_KWARGS & self.template_kwargs.keys():
            raise UserError(f"data.template_kwargs cannot set {min(reserved)}, which padless sets itself.")
        try:
            "".encode(self.encoding)
        except LookupError:
            raise UserError(f"{key('encoding')} must be a text encoding, not {self.encoding!r}.") from None


@dataclass
class SamplerConfig:
    """The order in which training examples are put into batches."""

    name: str = choice(
        "shuffled", "sequential", "bucketed", help="The order of the examples. Set it with `sampler=`."
    )
    seed: int = number(0, at_least=0, help="The seed of the shuffle. By default it is `seed`.")
    num_buckets: int | None = number(
        None,
        at_least=1,
        help="For `sampler=bucketed`, the number of buckets that examples are sorted into by length. null "
        "makes one for each batch of an epoch, up to 128.",
    )

    def check(self) -> None:
        if self.num_buckets is not None and self.name != "bucketed":
            raise UserError("sampler.num_buckets needs sampler=bucketed.")


def reads_key(source: str, key: str) -> bool:
    """Return whether `data.<key>` has any effect when `data.source` is `source`."""
    return key not in _SOURCES_OF_KEY or source in _SOURCES_OF_KEY[key]


def as_list(paths: Any) -> list[Any]:
    """Return the value of a key such as `data.path`, which may be null, one path or several, as a list."""
    if not paths:
        return []
    return list(paths) if isinstance(paths, Sequence) and not isinstance(paths, str) else [paths]

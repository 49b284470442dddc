"""A model's tokenizer, its chat template and the tokens that end a reply."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from itertools import chain
from os.path import commonprefix
from pathlib import Path
from typing import Any

from padless.batch import Messages
from padless.config import DataConfig, ModelConfig
from padless.errors import UserError, first_line

# For models without a template: the turns end to end, after whatever the tokenizer starts a text with.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}"
    "{% if message.role == 'system' %}{{ '\\n\\n' }}{% elif message.role == 'assistant' %}{{ eos_token }}"
    "{% endif %}{% endfor %}"
)
_QUESTION = {"role": "user", "content": "Padless asks"}
_REPLY = {"role": "assistant", "content": "Padless replies"}


class Chat:
    """What a template does around a reply is learnt by rendering a short made-up dialogue."""

    def __init__(
        self, tokenizer: Any, template: str | None, kwargs: dict[str, Any], eos_ids: set[int]
    ) -> None:
        self.tokenizer = tokenizer
        self.kwargs = kwargs
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        bos_id = tokenizer.bos_token_id
        self.bos: str = tokenizer.bos_token if tokenizer.encode("a")[:1] == [bos_id] else ""
        self.template = template or "{{ bos_token }}" * bool(self.bos) + PLAIN_TEMPLATE
        self.is_plain = self.template.endswith(PLAIN_TEMPLATE)
        tokenizer.chat_template = self.template

        prompt, finished = self.render([_QUESTION], generate=True), self.render([_QUESTION, _REPLY])
        if _QUESTION["content"] not in prompt or _REPLY["content"] not in finished:
            raise UserError("The chat template leaves out the messages' content. Check data.chat_template.")
        head, _, tail = finished.rpartition(_REPLY["content"])
        # What only the generation prompt has, such as `<think>`. A tag is never split.
        shared = re.sub(r"<[^<>\s]*$", "", commonprefix([prompt, head]))  # noqa: RUF071  (text, not paths)
        self.opener = "" if head.startswith(prompt) else prompt[len(shared) :]

        # A finished reply is its content, then `closer`, which ends in `end_of_turn`, then `trailer`.
        self.end_of_turn = self._end_of_turn(tail, eos_ids)
        before, found, after = tail.partition(self.end_of_turn)
        self.closer, self.trailer = (before + found, after) if found else (self.end_of_turn, tail)
        end_id = tokenizer.convert_tokens_to_ids(self.end_of_turn)
        self.stop_ids = frozenset(eos_ids | {end_id})
        self.stop_texts = tuple(filter(None, (self.decode([token]) for token in sorted(self.stop_ids))))
        self.pad_id: int = end_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    def _end_of_turn(self, tail: str, eos_ids: set[int]) -> str:
        """The added token that follows a reply, a declared one if several do; else the EOS."""
        added = {token.content: number for number, token in self.tokenizer.added_tokens_decoder.items()}
        present = sorted((text for text in added if text.strip() and text in tail), key=len, reverse=True)
        if present:
            token = "|".join(map(re.escape, present))
            run = re.findall(token, re.findall(f"(?:{token})+", tail)[0])
            return next((text for text in run if added[text] in eos_ids), run[0])
        if not eos_ids:
            raise UserError("The model declares no EOS token and its chat template ends a turn with none.")
        return self.tokenizer.eos_token or self.tokenizer.convert_ids_to_tokens(min(eos_ids))

    def render(self, messages: Messages, tools: Any = None, generate: bool = False) -> str:
        arguments = self.kwargs | ({"tools": tools} if tools else {})
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=generate, **arguments
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(f"The chat template failed: {first_line(error)}") from error

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Each text as it stands, with no BOS or EOS added. A turn that recurs is tokenised once."""
        turns = [self._split_turns(text) for text in texts]
        distinct = list(dict.fromkeys(chain.from_iterable(turns)))
        ids = dict(zip(distinct, self._encode(distinct)))
        return [list(chain.from_iterable(map(ids.__getitem__, parts))) for parts in turns]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if self._backend is None:
            return self.tokenizer(texts, add_special_tokens=False, verbose=False).input_ids if texts else []
        self._backend.no_truncation()
        self._backend.no_padding()
        return [encoded.ids for encoded in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    @cached_property
    def _split_turns(self) -> Callable[[str], list[str]]:
        """Cuts before each end of turn, if that is a token that nothing before it can merge with."""
        end = self.end_of_turn
        alike = [token for token in self.tokenizer.added_tokens_decoder.values() if end in token.content]
        if self._backend and [(t.lstrip, t.single_word, t.normalized) for t in alike] == [(False,) * 3]:

            def split(text: str) -> list[str]:
                first, *rest = text.split(end)
                return [first, *[end + turn for turn in rest]]

            return split
        return lambda text: [text]

    def decode(self, ids: Any) -> str:
        return self.tokenizer.decode(
            [int(token) for token in ids], skip_special_tokens=False, clean_up_tokenization_spaces=False
        )

    def save(self, folder: str | Path) -> None:
        self.tokenizer.save_pretrained(folder)

    @cached_property
    def anchor(self) -> str:
        """Text to put before a reply while tokenising, where a text's first word would gain a space."""
        for anchor in ("", self.end_of_turn, "\n"):
            start, skipped, rest = self.encode(["a", anchor, anchor + "b"])
            if self.decode(start + rest[len(skipped) :]).strip() == "ab":
                return anchor
        return ""

    @cached_property
    def digest(self) -> str:
        """Changes with anything that changes tokens."""
        self.encode([])  # clears the truncation and padding that are part of the backend's state
        vocabulary = self._backend.to_str() if self._backend else sorted(self.tokenizer.get_vocab().items())
        settings = [self.template, self.kwargs, self.tokenizer.special_tokens_map, self.bos, self.stop_texts]
        return hashlib.sha256(json.dumps([vocabulary, settings], default=str).encode()).hexdigest()


def load_chat(model: ModelConfig, data: DataConfig) -> Chat:
    template = None if data.chat_template in ("auto", "none") else _read_template(data.chat_template)
    tokenizer = _load_tokenizer(model)
    if data.chat_template == "auto" and tokenizer.chat_template:
        template = tokenizer.chat_template
        if isinstance(template, dict):  # some models name several
            template = template.get("default") or next(iter(template.values()))
    return Chat(tokenizer, template, dict(data.template_kwargs), _declared_eos(model, tokenizer))


def _read_template(path: str) -> str:
    try:
        template = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(
            f"data.chat_template must be auto, none or a Jinja file: {first_line(error)}"
        ) from error
    if not template.strip():
        raise UserError(f"The chat template {path} is empty.")
    return template


def _load_tokenizer(model: ModelConfig) -> Any:
    from transformers import AutoTokenizer

    name = model.name_or_path
    if name.startswith(("/", "./", "../")) and not Path(name).is_dir():
        raise UserError(f"The model folder {name} does not exist.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name, revision=model.revision, trust_remote_code=model.trust_remote_code
        )
    except Exception as error:  # the Hub client, the file system and the parsers each have their own
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{name} needs to run its own code. Allow it with model.trust_remote_code=true."
            ) from error
        raise UserError(
            f"Cannot load a tokenizer from {name}. Check model.name_or_path, the connection and, for a gated "
            f"model, `hf auth login`.\n{first_line(error)}"
        ) from error
    # Given a config and no vocabulary, transformers builds an empty tokenizer without a word.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UserError(f"{name} holds no tokenizer files.")
    return tokenizer


def _declared_eos(model: ModelConfig, tokenizer: Any) -> set[int]:
    from transformers.utils import cached_file

    declared = [tokenizer.eos_token_id]
    for name in ("config.json", "generation_config.json"):
        with suppress(OSError):  # either may be absent
            path = cached_file(model.name_or_path, name, revision=model.revision)
            try:
                config = json.loads(Path(path).read_bytes()) if path else {}
            except ValueError as error:
                raise UserError(f"{path} is not valid JSON: {error}") from error
            for section in (config, config.get("text_config") or {}):
                eos = section.get("eos_token_id")
                declared += eos if isinstance(eos, list) else [eos]
    return {token for token in declared if token is not None and 0 <= token < len(tokenizer)}

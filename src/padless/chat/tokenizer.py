"""A model's tokenizer, and its map from tokens to ids."""

import copy
import hashlib
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from os.path import commonprefix
from pathlib import Path
from typing import Any

from padless.chat.response_templates import BUILT_IN_TEMPLATES
from padless.chat.special_tokens import SpecialTokenEscaper, compile_any
from padless.chat.template import ChatTemplate
from padless.config import DataConfig, ModelConfig
from padless.errors import UserError, first_line


def load_tokenizer(model: ModelConfig) -> Any:
    """With the model's `add_tokens`."""
    from transformers import AutoTokenizer

    name = model.name_or_path
    if name.startswith(("/", "./", "../")) and not Path(name).is_dir():
        raise UserError(f"The model folder {name} does not exist.")
    try:
        # mistral-common's tokenizer, which comes with vLLM, would be chosen, and has no chat template.
        tokenizer = AutoTokenizer.from_pretrained(
            name, revision=model.revision, trust_remote_code=model.trust_remote_code, mistral_format=False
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
    there = tokenizer.get_added_vocab() if model.add_tokens else {}
    _add_tokens(tokenizer, (token for token in model.add_tokens if token not in there), special=False)
    return tokenizer


def _add_tokens(tokenizer: Any, tokens: Iterable[str], special: bool) -> None:
    """Decoding may skip a special token. Others stay in the text, as Qwen3's <think> does."""
    from transformers import AddedToken

    if added := [AddedToken(token, special=special, normalized=False) for token in dict.fromkeys(tokens)]:
        tokenizer.add_tokens(added, special_tokens=special)


def find_new_tokens(model: ModelConfig) -> list[str]:
    """Those of its `add_tokens` that its files do not have as added tokens."""
    there = load_tokenizer(replace(model, add_tokens=[])).get_added_vocab() if model.add_tokens else {}
    return [token for token in model.add_tokens if token not in there]


def describe_vocab_mismatch(ours: Any, theirs: Any) -> str | None:
    """One way in which two tokenizers' maps differ, if they do."""
    here, there = ours.get_vocab(), theirs.get_vocab()
    if not (different := here.items() ^ there.items()):
        return None
    token = min(different, key=lambda item: item[1])[0]
    return (
        f"the id of {token!r} is {there.get(token, 'missing')} there, and {here.get(token, 'missing')} here"
    )


# MERGED: A model's tokenizer, its chat template and the tokens that end a reply.

# For models without a template: the turns end to end, after whatever the tokenizer starts a text with.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}"
    "{% if message.role == 'system' %}{{ '\\n\\n' }}{% elif message.role == 'assistant' %}{{ eos_token }}"
    "{% endif %}{% endfor %}"
)
CHATML_TOOLS = Path(__file__).with_name("chatml_tools.jinja")
_SYSTEM = {"role": "system", "content": "Padless instructs"}
_QUESTION = {"role": "user", "content": "Padless asks"}
_REPLY = {"role": "assistant", "content": "Padless replies"}
_RESULT = {"role": "tool", "name": "look", "tool_call_id": "padless00", "content": "Padless finds"}
_ARGUMENT = "Padless calls"


def find_common_prefix(first: str, second: str) -> str:
    """A tag is never split."""
    return re.sub(r"<[^<>\s]*$", "", commonprefix([first, second]))  # noqa: RUF071  (text, not paths)


class ChatTokenizer:
    """What a template does around a reply is learnt by rendering short made-up dialogues."""

    def __init__(
        self,
        tokenizer: Any,
        template: str | dict[str, str] | None,
        kwargs: dict[str, Any],
        eos_ids: set[int],
        origin: str = "",
    ) -> None:
        self.tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        bos_id = tokenizer.bos_token_id
        self.bos: str = tokenizer.bos_token if tokenizer.encode("a")[:1] == [bos_id] else ""
        if isinstance(template, dict):  # some models have a second one, for dialogues with tools
            source = template.get("default") or next(iter(template.values()))
            tokenizer.chat_template = template | {"default": source}
        else:
            source = template or "{{ bos_token }}" * bool(self.bos) + PLAIN_TEMPLATE
            tokenizer.chat_template = source
        self.is_plain = source.endswith(PLAIN_TEMPLATE)
        self.template = ChatTemplate(tokenizer, source, kwargs, origin or tokenizer.name_or_path)
        self.render = self.template.render

        prompt, finished = self.render([_QUESTION], generate=True), self.render([_QUESTION, _REPLY])
        if _QUESTION["content"] not in prompt or _REPLY["content"] not in finished:
            raise self.template.refusal("leaves out the messages' content")
        head, _, tail = finished.rpartition(_REPLY["content"])
        # What only the generation prompt has, such as `<think>`.
        self.opener = "" if head.startswith(prompt) else prompt[len(find_common_prefix(prompt, head)) :]

        added = tokenizer.added_tokens_decoder.items()
        self._added = {token.content: number for number, token in added if token.content.strip()}
        self._special = {token.content for _, token in added if token.special}
        # GLM's templates close no turn: a reply ends with the token that opens the next.
        self._next_turn = "" if tail else self._first_token(self._after_reply())
        self.end_of_turn = self._next_turn or self._end_of_turn(tail, eos_ids)
        end_id = tokenizer.convert_tokens_to_ids(self.end_of_turn)
        # What the template writes after a reply that a model does not generate.
        self.trailer = tail.split(self.end_of_turn, 1)[-1]
        ends = {text for text, number in self._added.items() if number in eos_ids} | {self.end_of_turn}
        self.end_of_call = self._end_of_call(ends, tail) or self.end_of_turn
        self.terminators = frozenset(ends | {self.end_of_call})
        self.stop_ids = frozenset(eos_ids | set(tokenizer.convert_tokens_to_ids(list(self.terminators))))
        self.stop_texts = tuple(filter(None, (self.decode([token]) for token in sorted(self.stop_ids))))
        self.pad_id: int = end_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    def _end_of_turn(self, tail: str, eos_ids: set[int]) -> str:
        """The added token that follows a reply, a declared one if several do; else the EOS."""
        token = compile_any(text for text in self._added if text in tail)
        if first := re.search(f"(?:{token.pattern})+", tail):
            run = token.findall(first[0])
            return next((text for text in run if self._added[text] in eos_ids), run[0])
        if not eos_ids:
            raise UserError("The model declares no EOS token and its chat template ends a turn with none.")
        return self.tokenizer.eos_token or self.tokenizer.convert_ids_to_tokens(min(eos_ids))

    def _end_of_call(self, ends: set[str], tail: str) -> str:
        """The token that hands over to a tool, where a call does not end as other replies do."""
        called, answered = self._after_call
        if any(end in called for end in ends):
            return ""
        if self._next_turn:
            return self._first_token(answered.removeprefix(called))
        last = [text for text in self._special if called.rstrip().endswith(text)]
        return max(last, key=len) if last and self.end_of_turn in tail else ""

    def _first_token(self, text: str) -> str:
        return max(filter(text.startswith, self._added), key=len, default="")

    def _try(self, *messages: dict[str, Any], generate: bool = False) -> str:
        """Empty where the template does not take such a dialogue."""
        with suppress(UserError):
            return self.render(list(messages), generate=generate)
        return ""

    def _after_reply(self) -> str:
        return self._try(_QUESTION, _REPLY, _QUESTION, generate=True).partition(_REPLY["content"])[2]

    @cached_property
    def _after_call(self) -> tuple[str, str]:
        """What follows a call's arguments: as the last turn, and once the tool has answered."""
        for arguments in ({"text": _ARGUMENT}, json.dumps({"text": _ARGUMENT})):
            function = {"name": _RESULT["name"], "arguments": arguments}
            call = {"id": _RESULT["tool_call_id"], "type": "function", "function": function}
            turn = {"role": "assistant", "content": "", "tool_calls": [call]}
            if called := self._try(_QUESTION, turn).partition(_ARGUMENT)[2]:
                return called, self._try(_QUESTION, turn, _RESULT, generate=True).partition(_ARGUMENT)[2]
        return "", ""

    @cached_property
    def escaper(self) -> SpecialTokenEscaper:
        """The tokens that mark turns. Others, such as `<think>` or `<tool_call>`, are a reply's to use."""
        if self.is_plain:
            return SpecialTokenEscaper((), self._backend)
        turns = (_QUESTION, _REPLY, _QUESTION, _REPLY)
        start, _, between = (self._try(_SYSTEM, *turns) or self._try(*turns)).partition(_QUESTION["content"])
        called, answered = self._after_call
        # A system turn or a tool's may also hold tags that are part of its text, and those are not special.
        around = start + answered.removeprefix(commonprefix([called, answered]))  # noqa: RUF071
        found = {
            text for text in self._added if text in between or (text in around and text in self._special)
        }
        found = {text for text in found if not text.isalnum() and "think" not in text.lower()}
        return SpecialTokenEscaper(
            found | (self.terminators | {self.bos}) & self._added.keys(), self._backend
        )

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Each text as it stands, with no BOS or EOS added. A turn that recurs is tokenised once."""
        turns = [self.split_turns(text) for text in texts]
        distinct = list(dict.fromkeys(chain.from_iterable(turns)))
        ids = dict(zip(distinct, self._encode(distinct)))
        ids |= {
            turn: self.escaper.encode(turn) for turn in filter(SpecialTokenEscaper.has_placeholder, distinct)
        }
        return [list(chain.from_iterable(map(ids.__getitem__, parts))) for parts in turns]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if self._backend is None:
            return self.tokenizer(texts, add_special_tokens=False, verbose=False).input_ids if texts else []
        if self._backend.truncation or self._backend.padding:  # a change fails while another thread encodes
            self._backend.no_truncation()
            self._backend.no_padding()
        return [encoded.ids for encoded in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    @cached_property
    def split_turns(self) -> Callable[[str], list[str]]:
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

    def scoring_tokenizer(self) -> Any:
        """The tokenizer to save with a reward model.

        A score holds only for the text that training saw, so the template's kwargs become its defaults.
        """
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer.pad_token_id = self.pad_id  # a classifier finds the end of a text by its padding
        defaults = "".join(
            f"{{% set {key} = {key} if {key} is defined else {value!r} %}}\n"
            for key, value in self.template.kwargs.items()
            if key.isidentifier()
        )
        own = tokenizer.chat_template
        tokenizer.chat_template = (
            {name: defaults + each for name, each in own.items()} if isinstance(own, dict) else defaults + own
        )
        return tokenizer

    @property
    def ends_in_pad(self) -> bool:
        """Whether a whole dialogue does."""
        return self.encode([self.render([_QUESTION, _REPLY])])[0][-1] == self.pad_id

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
        template = [self.tokenizer.chat_template, self.template.kwargs]
        settings = [template, self.tokenizer.special_tokens_map, self.bos, self.stop_texts]
        return hashlib.sha256(json.dumps([vocabulary, settings], default=str).encode()).hexdigest()


def load_chat_tokenizer(model: ModelConfig, data: DataConfig) -> ChatTokenizer:
    path = str(CHATML_TOOLS) if data.chat_template == CHATML_TOOLS.stem else data.chat_template
    template = None if path in ("auto", "none") else _read_template(path)
    tokenizer = load_tokenizer(model)
    if data.chat_template == CHATML_TOOLS.stem:
        if not {"<|im_start|>", "<|im_end|>"} <= tokenizer.get_added_vocab().keys():
            raise UserError(
                f"data.chat_template=chatml_tools needs the tokens <|im_start|> and <|im_end|>, which "
                f"{model.name_or_path} lacks. Name a Jinja file that suits this model."
            )
        tokenizer.response_template = BUILT_IN_TEMPLATES[CHATML_TOOLS.stem]  # saved with the model
    origin = f"data.chat_template={data.chat_template}"
    if data.chat_template == "auto":
        template, origin = tokenizer.chat_template or _read_processor_template(model), model.name_or_path
    settings = template, dict(data.template_kwargs), _read_eos_ids(model, tokenizer), origin
    chat = ChatTokenizer(tokenizer, *settings)
    # A new token that opens or ends a turn is no part of a reply's text.
    if marking := [
        token for token in find_new_tokens(model) if token in chat.terminators | chat.escaper.stand_ins.keys()
    ]:
        _add_tokens(tokenizer, marking, special=True)
        chat = ChatTokenizer(tokenizer, *settings)
    return chat


def _read_template(path: str) -> str:
    try:
        template = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(
            f"data.chat_template must be auto, none, chatml_tools or a Jinja file: {first_line(error)}"
        ) from error
    if not template.strip():
        raise UserError(f"The chat template {path} is empty.")
    return template


def _read_processor_template(model: ModelConfig) -> str | None:
    """Some multimodal models, such as Mistral Small 3.1, keep their template only in this file."""
    return _read_optional_json(model, "chat_template.json").get("chat_template")


def _read_eos_ids(model: ModelConfig, tokenizer: Any) -> set[int]:
    configs = [_read_optional_json(model, name) for name in ("config.json", "generation_config.json")]
    sections = [section for config in configs for section in (config, config.get("text_config") or {})]
    return collect_eos_ids(tokenizer, *(section.get("eos_token_id") for section in sections))


def collect_eos_ids(tokenizer: Any, *declared: int | list[int] | None) -> set[int]:
    """The tokenizer's own EOS, and those of the configs' `eos_token_id` values that it has a token for."""
    ids = [tokenizer.eos_token_id]
    for eos in declared:
        ids += eos if isinstance(eos, list) else [eos]
    return {token for token in ids if token is not None and 0 <= token < len(tokenizer)}


def _read_optional_json(model: ModelConfig, name: str) -> dict[str, Any]:
    from transformers.utils import cached_file

    with suppress(OSError):
        if path := cached_file(model.name_or_path, name, revision=model.revision):
            try:
                return json.loads(Path(path).read_bytes())
            except ValueError as error:
                raise UserError(f"{path} is not valid JSON: {error}") from error
    return {}

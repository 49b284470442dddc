"""Load a model's tokenizer together with its chat template and the tokens that end a reply."""

import copy
import hashlib
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from os.path import commonprefix
from pathlib import Path
from typing import Any

from padless.chat.images import ChatImages
from padless.chat.messages import find_reasoning_tags
from padless.chat.response_templates import BUILT_IN_TEMPLATES
from padless.chat.special_tokens import SpecialTokenEscaper, compile_any, has_placeholder
from padless.chat.template import ChatTemplate
from padless.config import DataConfig, ModelConfig
from padless.errors import UserError, first_line
from padless.images.identity import is_marked
from padless.images.processor import ImageProcessor, load_image_processor

# For models without a chat template: the messages end to end, with an EOS after each reply.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}"
    "{% if message.role == 'system' %}{{ '\\n\\n' }}{% elif message.role == 'assistant' %}{{ eos_token }}"
    "{% endif %}{% endfor %}"
)
CHATML_TOOLS = Path(__file__).with_name("chatml_tools.jinja")

# Dummy messages, which are rendered to see what a chat template writes around them.
_SYSTEM = {"role": "system", "content": "Padless instructs"}
PROBE_QUESTION = {"role": "user", "content": "Padless asks"}
_REPLY = {"role": "assistant", "content": "Padless replies"}
_RESULT = {"role": "tool", "name": "look", "tool_call_id": "padless00", "content": "Padless finds"}
_ARGUMENT = "Padless calls"


def find_common_prefix(first: str, second: str) -> str:
    """Return the longest common prefix of two texts that does not end inside a `<tag>`."""
    return re.sub(r"<[^<>\s]*$", "", commonprefix([first, second]))  # noqa: RUF071  (text, not paths)


class ChatTokenizer:
    """A transformers tokenizer with its chat template, and the tokens with which that template ends a reply.

    Templates do not declare how a turn ends, so this is found out by rendering short dummy dialogues.

    Attributes:
        bos: the BOS token if the tokenizer adds one to a text, else "".
        is_plain: whether the model has no chat template, so that `PLAIN_TEMPLATE` is used.
        reasoning_tags: the tags around reasoning, if the template knows any.
        generation_suffix: text that ends the generation prompt but is not in a finished reply, as `<think>`.
        end_of_turn: the token that ends a reply.
        end_of_call: the token that ends a reply that calls a tool. Often the same as `end_of_turn`.
        trailer: text that the template writes after `end_of_turn`, which a model does not generate.
        terminators: the text of each token that may end a reply.
        stop_ids, stop_texts: the tokens at which generation stops: the terminators and every declared EOS.
    """

    def __init__(
        self,
        tokenizer: Any,
        template: str | dict[str, str] | None,
        kwargs: dict[str, Any],
        eos_ids: set[int],
        origin: str = "",
        images: ChatImages | None = None,
        is_models_own: bool = False,
    ) -> None:
        self.tokenizer, self.images = tokenizer, images or ChatImages()
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        bos_id = tokenizer.bos_token_id
        self.bos: str = tokenizer.bos_token if tokenizer.encode("a")[:1] == [bos_id] else ""
        if isinstance(template, dict):  # some models have a second template, for dialogues with tools
            source = template.get("default") or next(iter(template.values()))
            tokenizer.chat_template = template | {"default": source}
        else:
            source = template or ("{{ bos_token }}" if self.bos else "") + PLAIN_TEMPLATE
            tokenizer.chat_template = source
        self.is_plain = source.endswith(PLAIN_TEMPLATE)
        self.reasoning_tags = find_reasoning_tags(source)
        self.template = ChatTemplate(
            tokenizer, source, kwargs, origin or tokenizer.name_or_path, self.images, is_models_own
        )
        self.render = self.template.render

        prompt, finished = self.render([PROBE_QUESTION], generate=True), self.render([PROBE_QUESTION, _REPLY])
        if PROBE_QUESTION["content"] not in prompt or _REPLY["content"] not in finished:
            raise self.template.error("leaves out the messages' content")
        head, _, tail = finished.rpartition(_REPLY["content"])
        shared = prompt if head.startswith(prompt) else find_common_prefix(prompt, head)
        self.generation_suffix = prompt[len(shared) :]

        added = tokenizer.added_tokens_decoder.items()
        self._added_ids = {token.content: token_id for token_id, token in added if token.content.strip()}
        self._special = {token.content for _, token in added if token.special}
        # GLM's templates have no end-of-turn token: a reply ends with the next turn's, such as `<|user|>`.
        self._next_turn_token = ""
        if not tail:
            two_turns = self.template.try_render(PROBE_QUESTION, _REPLY, PROBE_QUESTION, generate=True)
            self._next_turn_token = self._find_leading_token(two_turns.partition(_REPLY["content"])[2])
        self.end_of_turn = self._next_turn_token or self._find_end_of_turn(tail, eos_ids)
        self.trailer = tail.split(self.end_of_turn, 1)[-1]
        ends = {text for text, token_id in self._added_ids.items() if token_id in eos_ids}
        ends.add(self.end_of_turn)
        self.end_of_call = self._find_end_of_call(ends, tail) or self.end_of_turn
        self.terminators = frozenset(ends | {self.end_of_call})
        self.terminator_pattern = compile_any(self.terminators)
        self.stop_ids = frozenset(eos_ids | set(tokenizer.convert_tokens_to_ids(list(self.terminators))))
        self.stop_texts = tuple(filter(None, (self.decode([token]) for token in sorted(self.stop_ids))))
        end_id = tokenizer.convert_tokens_to_ids(self.end_of_turn)
        self.pad_id: int = end_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Tokenise each text without adding BOS or EOS. A chat turn that repeats is tokenised only once."""
        split_texts = [self.split_turns(text) for text in texts]
        distinct = list(dict.fromkeys(chain.from_iterable(split_texts)))
        text_only = [turn for turn in distinct if not is_marked(turn)]
        ids = dict(zip(text_only, self._encode_batch(text_only)))
        ids |= {turn: self.escaper.encode(turn) for turn in filter(has_placeholder, text_only)}
        ids |= {turn: self.images.encode(turn, self._encode_turn) for turn in distinct if turn not in ids}
        return [list(chain.from_iterable(map(ids.__getitem__, turns))) for turns in split_texts]

    def decode(self, ids: Any) -> str:
        """Return the exact text of the ids, with special tokens and spacing kept."""
        ids = [int(token) if token >= 0 else self.images.processor.placeholder_id for token in ids]
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def split_turns(self, text: str) -> list[str]:
        """Split text before each end-of-turn token, provided that doing so cannot change the token ids."""
        if not self._can_split_turns:
            return [text]
        end = self.end_of_turn
        first, *rest = text.split(end)
        return [first, *[end + turn for turn in rest]]

    def scoring_tokenizer(self) -> Any:
        """Return a copy of the tokenizer to save with a reward model.

        A score is valid only for text in the format of training, so `data.template_kwargs` are written into
        the template as defaults.
        """
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer.pad_token_id = self.pad_id  # a classifier finds the end of a text by its padding
        defaults = "".join(
            f"{{% set {key} = {key} if {key} is defined else {value!r} %}}\n"
            for key, value in self.template.kwargs.items()
            if key.isidentifier()
        )
        template = tokenizer.chat_template
        if isinstance(template, dict):
            tokenizer.chat_template = {name: defaults + text for name, text in template.items()}
        else:
            tokenizer.chat_template = defaults + template
        return tokenizer

    @property
    def ends_in_pad(self) -> bool:
        """Whether the last token of a rendered dialogue is the pad token."""
        return self.encode([self.render([PROBE_QUESTION, _REPLY])])[0][-1] == self.pad_id

    @cached_property
    def escaper(self) -> SpecialTokenEscaper:
        """The object that keeps turn delimiters, such as `<|im_end|>`, as plain text inside messages.

        Other special tokens, such as `<think>`, are not escaped, since a reply may use them.
        """
        if self.is_plain:
            return SpecialTokenEscaper((), self._backend)
        turns = (PROBE_QUESTION, _REPLY, PROBE_QUESTION, _REPLY)
        rendered = self.template.try_render(_SYSTEM, *turns) or self.template.try_render(*turns)
        start, _, between_turns = rendered.partition(PROBE_QUESTION["content"])
        after_call, with_result = self._text_after_call
        # System and tool turns may contain ordinary tags such as `<tool_response>`. So there, only tokens
        # that the tokenizer marks as special count as turn delimiters.
        system_and_tool = start + with_result.removeprefix(commonprefix([after_call, with_result]))  # noqa: RUF071
        found = {text for text in self._added_ids if text in between_turns}
        found |= {text for text in self._special & self._added_ids.keys() if text in system_and_tool}
        found = {text for text in found if not text.isalnum() and "think" not in text.lower()}
        found |= (self.terminators | {self.bos}) & self._added_ids.keys()
        return SpecialTokenEscaper(found, self._backend)

    @cached_property
    def anchor(self) -> str:
        """Text to put before a reply while tokenising it, and to strip from the ids afterwards.

        SentencePiece tokenizers add a space to the first word of a text, which a reply must not get.
        """
        for anchor in ("", self.end_of_turn, "\n"):
            start, skipped, rest = self.encode(["a", anchor, anchor + "b"])
            if self.decode(start + rest[len(skipped) :]).strip() == "ab":
                return anchor
        return ""

    @cached_property
    def digest(self) -> str:
        """A hash of everything that affects token ids: the vocabulary, the template and its variables."""
        self.encode([])  # clears the truncation and padding that are part of the backend's state
        vocabulary = self._backend.to_str() if self._backend else sorted(self.tokenizer.get_vocab().items())
        template = [self.tokenizer.chat_template, self.template.kwargs]
        settings = [template, self.tokenizer.special_tokens_map, self.bos, self.stop_texts]
        return hashlib.sha256(json.dumps([vocabulary, settings], default=str).encode()).hexdigest()

    def _encode_turn(self, text: str) -> list[int]:
        return self.escaper.encode(text) if has_placeholder(text) else self._encode_batch([text])[0]

    def _encode_batch(self, texts: list[str]) -> list[list[int]]:
        if self._backend is None:
            return self.tokenizer(texts, add_special_tokens=False, verbose=False).input_ids if texts else []
        # Turn these off only if they are on: changing the tokenizer fails while another thread is encoding.
        if self._backend.truncation or self._backend.padding:
            self._backend.no_truncation()
            self._backend.no_padding()
        return [encoded.ids for encoded in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    @cached_property
    def _can_split_turns(self) -> bool:
        """Whether splitting text before each end-of-turn token is sure to leave the token ids unchanged."""
        tokens = [t for t in self.tokenizer.added_tokens_decoder.values() if self.end_of_turn in t.content]
        if not self._backend or len(tokens) != 1:
            return False
        return not (tokens[0].lstrip or tokens[0].single_word or tokens[0].normalized)

    def _find_end_of_turn(self, tail: str, eos_ids: set[int]) -> str:
        """Return the token that ends an assistant turn, given the template's text after a reply, `tail`.

        That is the first added token in `tail` or, of several in a row, one that is in `eos_ids`. If `tail`
        has no added token, it is the EOS token.
        """
        pattern = compile_any(text for text in self._added_ids if text in tail)
        if first_run := re.search(f"(?:{pattern.pattern})+", tail):
            tokens = pattern.findall(first_run[0])
            return next((text for text in tokens if self._added_ids[text] in eos_ids), tokens[0])
        if not eos_ids:
            raise UserError(
                "Nothing can end a reply: the model has no EOS token, and its chat template writes no "
                "end-of-turn token."
            )
        return self.tokenizer.eos_token or self.tokenizer.convert_ids_to_tokens(min(eos_ids))

    def _find_end_of_call(self, ends: set[str], tail: str) -> str:
        """Return the token that ends a tool call, or "" if a call ends like any other reply."""
        after_call, with_result = self._text_after_call
        if any(end in after_call for end in ends):
            return ""
        if self._next_turn_token:
            return self._find_leading_token(with_result.removeprefix(after_call))
        last = [text for text in self._special if after_call.rstrip().endswith(text)]
        return max(last, key=len) if last and self.end_of_turn in tail else ""

    def _find_leading_token(self, text: str) -> str:
        return max(filter(text.startswith, self._added_ids), key=len, default="")

    @cached_property
    def _text_after_call(self) -> tuple[str, str]:
        """What the chat template writes after the last argument of a dummy tool call, in two cases.

        In the first string the call ends the dialogue, and in the second a tool result follows it.
        """
        for arguments in ({"text": _ARGUMENT}, json.dumps({"text": _ARGUMENT})):
            function = {"name": _RESULT["name"], "arguments": arguments}
            call = {"id": _RESULT["tool_call_id"], "type": "function", "function": function}
            turn = {"role": "assistant", "content": "", "tool_calls": [call]}
            if after_call := self.template.try_render(PROBE_QUESTION, turn).partition(_ARGUMENT)[2]:
                with_result = self.template.try_render(PROBE_QUESTION, turn, _RESULT, generate=True)
                return after_call, with_result.partition(_ARGUMENT)[2]
        return "", ""


def load_chat_tokenizer(
    model: ModelConfig,
    data: DataConfig,
    load_processor: Callable[[Any, dict[str, Any]], ImageProcessor] | None = None,
) -> ChatTokenizer:
    """Load the model's tokenizer with the chat template that `data.chat_template` selects.

    `load_processor(tokenizer, data.image_kwargs)` gives the image processor, by default from `model`.
    """
    path = str(CHATML_TOOLS) if data.chat_template == CHATML_TOOLS.stem else data.chat_template
    template = None if path in ("auto", "none") else _read_template(path)
    tokenizer = load_tokenizer(model)
    if data.chat_template == CHATML_TOOLS.stem:
        if not {"<|im_start|>", "<|im_end|>"} <= tokenizer.get_added_vocab().keys():
            raise UserError(
                f"data.chat_template=chatml_tools needs the tokens <|im_start|> and <|im_end|>, which "
                f"{model.name_or_path} lacks. Give the path of a Jinja file that suits this model."
            )
        tokenizer.response_template = BUILT_IN_TEMPLATES[CHATML_TOOLS.stem]  # saved with the model
    origin = f"data.chat_template={data.chat_template}"
    if data.chat_template == "auto":
        template, origin = tokenizer.chat_template, model.name_or_path
        # Some multimodal models, such as Mistral Small 3.1, keep their template only in the processor's file.
        template = template or _read_optional_json(model, "chat_template.json").get("chat_template")
    load_processor = load_processor or partial(load_image_processor, model)
    images = ChatImages(partial(load_processor, tokenizer, dict(data.image_kwargs)), data.fetch_images)
    settings = template, dict(data.template_kwargs), _read_eos_ids(model, tokenizer), origin, images
    build = partial(ChatTokenizer, tokenizer, *settings, is_models_own=data.chat_template == "auto")
    chat = build()
    # A token from `model.add_tokens` that delimits turns is made special, so that decoding can skip it.
    new_tokens = find_new_tokens(model)
    delimiters = [token for token in new_tokens if token in {*chat.terminators, *chat.escaper.placeholders}]
    if delimiters:
        _add_tokens(tokenizer, delimiters, special=True)
        chat = build()
    return chat


def load_tokenizer(model: ModelConfig) -> Any:
    """Load the model's transformers tokenizer, and add the tokens of `model.add_tokens` to it."""
    from transformers import AutoTokenizer

    name = model.name_or_path
    if name.startswith(("/", "./", "../")) and not Path(name).is_dir():
        raise UserError(f"The model folder {name} does not exist.")
    try:
        # Without mistral_format=False, installing vLLM would select mistral-common, which has no template.
        tokenizer = AutoTokenizer.from_pretrained(
            name, revision=model.revision, trust_remote_code=model.trust_remote_code, mistral_format=False
        )
    except Exception as error:  # the Hub client, the file system and the parsers raise different types
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{name} needs to run its own code. Allow it with {model.key('trust_remote_code')}=true."
            ) from error
        raise UserError(
            f"Cannot load a tokenizer from {name}. Check {model.key('name_or_path')}, the connection and, "
            f"for a gated model, `hf auth login`.\n{first_line(error)}"
        ) from error
    # Given a config and no vocabulary, transformers silently builds an empty tokenizer.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UserError(f"{name} holds no tokenizer files.")
    existing = tokenizer.get_added_vocab() if model.add_tokens else {}
    _add_tokens(tokenizer, (token for token in model.add_tokens if token not in existing), special=False)
    return tokenizer


def find_new_tokens(model: ModelConfig) -> list[str]:
    """Return the tokens of `model.add_tokens` that are not already added tokens in the tokenizer's files."""
    existing = load_tokenizer(replace(model, add_tokens=[])).get_added_vocab() if model.add_tokens else {}
    return [token for token in model.add_tokens if token not in existing]


def describe_vocab_mismatch(ours: Any, theirs: Any) -> str | None:
    """Describe the first token whose id differs between two tokenizers, or return None if none does."""
    here, there = ours.get_vocab(), theirs.get_vocab()
    different = here.items() ^ there.items()
    if not different:
        return None
    token = min(different, key=lambda item: item[1])[0]
    our_id, their_id = here.get(token, "missing"), there.get(token, "missing")
    return f"the id of {token!r} is {their_id} there, and {our_id} here"


def collect_eos_ids(tokenizer: Any, *declared: int | list[int] | None) -> set[int]:
    """Return the tokenizer's EOS id, and those of the declared `eos_token_id` values in its vocabulary."""
    ids = [tokenizer.eos_token_id]
    for eos in declared:
        ids += eos if isinstance(eos, list) else [eos]
    return {token for token in ids if token is not None and 0 <= token < len(tokenizer)}


def _add_tokens(tokenizer: Any, tokens: Iterable[str], special: bool) -> None:
    """Add tokens to the vocabulary. Decoding may skip special ones, while others always stay in the text."""
    from transformers import AddedToken

    if added := [AddedToken(token, special=special, normalized=False) for token in dict.fromkeys(tokens)]:
        tokenizer.add_tokens(added, special_tokens=special)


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


def _read_eos_ids(model: ModelConfig, tokenizer: Any) -> set[int]:
    configs = [_read_optional_json(model, name) for name in ("config.json", "generation_config.json")]
    sections = [section for config in configs for section in (config, config.get("text_config") or {})]
    return collect_eos_ids(tokenizer, *(section.get("eos_token_id") for section in sections))


def _read_optional_json(model: ModelConfig, name: str) -> dict[str, Any]:
    """Read one of the model's JSON files, or return {} if the model has no such file."""
    from transformers.utils import cached_file

    with suppress(OSError):
        if path := cached_file(model.name_or_path, name, revision=model.revision):
            try:
                return json.loads(Path(path).read_bytes())
            except ValueError as error:
                raise UserError(f"{path} is not valid JSON: {error}") from error
    return {}

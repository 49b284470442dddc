"""A chat template, rendered as `apply_chat_template` renders it."""

from functools import cached_property
from typing import Any

from padless.batch import Messages
from padless.errors import UserError, first_line

ANOTHER = "Give another with data.chat_template."


class Template:
    """The tokenizer's. `origin` is the file or the model that it came from."""

    def __init__(self, tokenizer: Any, source: str, kwargs: dict[str, Any], origin: str) -> None:
        from transformers import PreTrainedTokenizerBase

        self.tokenizer = tokenizer
        self.source = source
        self.kwargs = kwargs
        self.origin = origin
        self._is_stock = type(tokenizer).apply_chat_template is PreTrainedTokenizerBase.apply_chat_template

    def render(
        self,
        messages: Messages,
        tools: Any = None,
        generate: bool = False,
        kwargs: dict[str, Any] | None = None,
    ) -> str:
        try:
            if self._is_stock and not (tools or kwargs or "tools" in self.kwargs) and _are_text(messages):
                # transformers has nothing to prepare here, and its preparing costs more than the template.
                compiled, variables = self._compiled
                variables = variables | {"messages": messages, "add_generation_prompt": generate}
                return "".join(compiled.root_render_func(compiled.new_context(variables, shared=True)))
            arguments = self.kwargs | (kwargs or {}) | ({"tools": tools} if tools else {})
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=generate, **arguments
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise self.refusal(f"failed: {first_line(error).rstrip('.')}", "") from error

    @cached_property
    def _compiled(self) -> tuple[Any, dict[str, Any]]:
        from transformers.utils.chat_template_utils import _compile_jinja_template

        compiled = _compile_jinja_template(self.source)
        compiled.globals = dict(compiled.globals)  # each render lists them, which a ChainMap does slowly
        _remember_verdicts(compiled.environment)
        defaults = {"tools": None, "documents": None, **self.tokenizer.special_tokens_map}
        return compiled, compiled.globals | defaults | self.kwargs

    def refusal(self, fault: str, remedy: str = ANOTHER) -> UserError:
        origin = self.origin and f"(The template is that of {self.origin}.)"
        return UserError(" ".join(filter(None, (f"The chat template {fault}.", remedy, origin))))


def _remember_verdicts(sandbox: Any) -> None:
    """Jinja's sandbox judges an attribute by its name and its owner's type, anew on each use."""
    judge, verdicts = type(sandbox).is_safe_attribute, {}

    def is_safe_attribute(owner: Any, name: str, value: Any) -> bool:
        if (key := (type(owner), name)) not in verdicts:
            verdicts[key] = judge(sandbox, owner, name, value)
        return verdicts[key]

    sandbox.is_safe_attribute = is_safe_attribute


def _are_text(messages: Messages) -> bool:
    """Whether each is a role and a text, and no more."""
    return all(len(message) == 2 and type(message.get("content")) is str for message in messages)

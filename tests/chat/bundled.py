"""The chat templates that TRL bundles, each with a byte-level tokenizer that has its control tokens."""

import re
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from padless.chat.tokenizer import ChatTokenizer

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
_CONTROL = re.compile(
    r"<[|｜][^<>\s'\"{}]+>|<[a-z_]+\|>|</?(?:think|user|assistant)>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"  # noqa: RUF001
)
# What the models' configs declare beside the EOS. Those that only hand over to a tool or a user are left out.
_DECLARED = (
    *(
        "<|im_end|>",
        "<|eot_id|>",
        "<|eot|>",
        "<end_of_turn>",
        "<turn|>",
        "<|END_OF_TURN_TOKEN|>",
        "<|return|>",
    ),
    *("<｜end▁of▁sentence｜>", "<|content_model_end_sampling|>", "</assistant>", "<end_of_utterance>"),  # noqa: RUF001
)

CALL = {"id": "abc123xyz", "type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}
RESULT = {"role": "tool", "name": "tide", "tool_call_id": "abc123xyz", "content": "4 metres"}
_PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A town"}}}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "The sea's height", "parameters": _PORT}}
]


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def declared(name):
    template = (FOLDER / f"{name}.jinja").read_text()
    ends = [end for end in _DECLARED if end in template]
    return ["</s>", *ends, *["<|end|>"] * (name.startswith("phi") and "<|end|>" in template)]


def bundled_tokenizer(name):
    template = (FOLDER / f"{name}.jinja").read_text()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: number for number, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted({*_CONTROL.findall(template), "<s>", "</s>"}))
    bos = [("<s>", backend.token_to_id("<s>"))]
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def bundled_chat(name, tokenizer=None, **kwargs):
    tokenizer = tokenizer or bundled_tokenizer(name)
    eos_ids = set(tokenizer.convert_tokens_to_ids(declared(name)))
    return ChatTokenizer(tokenizer, tokenizer.chat_template, kwargs, eos_ids, name)

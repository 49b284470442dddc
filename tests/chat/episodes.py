"""Model families whose tool calls padless parses without configuration, and sample replies of each."""

from functools import cache

from padless.batch import Example
from padless.chat.tokenizer import CHATML_TOOLS, ChatTokenizer
from padless.chat.transcript import TranscriptFactory
from padless.config import DataConfig
from tests.chat.bundled import bundled_tokenizer, declared

_TYPES = {"port": "string", "days": "integer", "exact": "boolean", "hours": "array"}
_PROPERTIES = {name: {"type": kind, "description": f"The {name}"} for name, kind in _TYPES.items()}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["port"]}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "Height", "parameters": _PARAMETERS}}
]
ARGUMENTS = {"port": "007", "days": 2, "exact": True, "hours": [1, 2]}
_JSON = '{"port": "007", "days": 2, "exact": true, "hours": [1, 2]}'
_HERMES = f'<tool_call>\n{{"name": "tide", "arguments": {_JSON}}}\n</tool_call>'
_QWEN_VALUES = {"port": "007", "days": "2", "exact": "True", "hours": "[1, 2]"}
_QWEN = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in _QWEN_VALUES.items())
_GLM = "".join(
    f"<arg_key>{key}</arg_key>\n<arg_value>{value.lower()}</arg_value>\n"
    for key, value in _QWEN_VALUES.items()
)
# For each family: the start of any reply, a call with its terminator, and "High." with its terminator.
WRITES = {
    "qwen2_5": ("", _HERMES, "<|im_end|>", "High.", "<|im_end|>"),
    "qwen3": ("<think>\nHmm\n</think>\n\n", _HERMES, "<|im_end|>", "High.", "<|im_end|>"),
    "qwen3_5_think": (
        "Hmm\n</think>\n\n",
        f"<tool_call>\n<function=tide>\n{_QWEN}</function>\n</tool_call>",
        *("<|im_end|>", "High.", "<|im_end|>"),
    ),
    "llama3_1": ("", f'{{"name": "tide", "parameters": {_JSON}}}', "<|eot_id|>", "High.", "<|eot_id|>"),
    "glm4moe": (
        "\n<think>Hmm</think>\n",
        f"<tool_call>tide\n{_GLM}</tool_call>",
        *("<|observation|>", "High.", "<|user|>"),
    ),
    "gptoss": (
        "<|channel|>analysis<|message|>Hmm<|end|><|start|>assistant",
        f" to=functions.tide<|channel|>commentary json<|message|>{_JSON}",
        *("<|call|>", "<|channel|>final<|message|>High.", "<|return|>"),
    ),
    "chatml_tools": ("", f"<call>tide {_JSON}</call>", "<|im_end|>", "High.", "<|im_end|>"),
}
FAMILIES = list(WRITES)


def call_of(family):
    return "".join(WRITES[family][:3])


def answer_of(family):
    return WRITES[family][0] + "".join(WRITES[family][3:])


@cache
def chat_of(family, **kwargs):
    """As in the real tokenizers, the tags of calls and results are added tokens, though not special ones."""
    name = "smollm2" if family == "chatml_tools" else family
    tokenizer = bundled_tokenizer(name)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "High"])
    tokenizer.add_tokens(["<|python_tag|>", "<|constrain|>"], special_tokens=True)
    template = CHATML_TOOLS.read_text() if family == "chatml_tools" else tokenizer.chat_template
    ends = declared(name) + ["<|eom_id|>"] * (family == "llama3_1")
    return ChatTokenizer(tokenizer, template, kwargs, set(tokenizer.convert_tokens_to_ids(ends)), family)


@cache
def transcripts_of(family, tools=True, stop=(), **kwargs):
    return TranscriptFactory(
        chat_of(family, **kwargs), DataConfig(), TOOLS if tools else None, None, list(stop)
    )


class EpisodeDriver:
    """Drives one episode's transcript with replies that are given as text, not as ids."""

    def __init__(self, transcripts, example=None, opening=None):
        self.chat, self.tools = transcripts.chat, transcripts.tools
        self.transcript = transcripts.start(example or Example(0, (), "Tide?"), opening)

    def ids(self, text):
        return self.chat.tokenizer.encode(text, add_special_tokens=False)

    def reply(self, written, ended=True):
        ids = self.ids(written) if isinstance(written, str) else written
        self.sequence = self.prompt() + ids
        self.last = self.transcript.add_reply(ids, ended)
        return self.last

    def observe(self, text="4 metres"):
        """A result for each of the last reply's calls, or else a user turn."""
        results = [
            {"role": "tool", "name": call.name, "tool_call_id": call.id, "content": call.error or text}
            for call in self.last.calls
        ]
        self.transcript.add_observation(results or [{"role": "user", "content": text}])

    def prompt(self):
        return self.transcript.prompt().tolist()

    def added(self):
        """What the prompt has after the last turn's ids, or None if it does not start with them."""
        prompt, length = self.prompt(), len(self.sequence)
        return self.chat.decode(prompt[length:]) if prompt[:length] == self.sequence else None

    def oracle(self):
        return self.ids(
            self.chat.tokenizer.apply_chat_template(
                self.transcript.messages,
                tools=self.tools,
                add_generation_prompt=True,
                tokenize=False,
                **self.chat.template.kwargs,
            )
        )

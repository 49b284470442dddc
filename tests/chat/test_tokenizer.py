"""Loading a chat tokenizer, and the token ids and stop tokens that it gives."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from padless.batch import Example
from padless.chat.tokenizer import load_chat_tokenizer
from padless.chat.transcript import TranscriptFactory
from padless.config import DataConfig, ModelConfig
from padless.errors import UserError
from tests.chat.episodes import EpisodeDriver
from tests.chat.helpers import chat_with, prompt_text, targets, turns
from tests.tiny import CHAT_TEMPLATE, tiny_tokenizer

ROW = {"prompt": "q", "completion": "a"}
# Only the last reply keeps its thinking block, which a switch moves into the prompt.
THINKING = (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
# A run of tool results is one turn. ARGUMENTS stands for the template's way with a call's arguments.
TOOLS = (
    "{{ tools | tojson if tools }}{% for m in messages %}{% if m.role == 'tool' %}"
    "{% if loop.previtem.role != 'tool' %}<|start|>tool\n{% endif %}[{{ m.content }}]"
    "{% if loop.last or loop.nextitem.role != 'tool' %}<|end|>\n{% endif %}"
    "{% else %}<|start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls %}"
    "{% set a = call.function.arguments %}{{ call.function.name }}{{ ARGUMENTS }}"
    "{% endfor %}<|end|>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def calling(arguments):
    call = {"type": "function", "function": {"name": "look", "arguments": arguments}}
    results = [{"role": "tool", "content": text} for text in ("r1", "r2")]
    return [
        *turns("q"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        *results,
        turns("", "a")[1],
    ]


def test_several_replies_form_one_sequence_with_one_end_of_turn_token_each(load, chat):
    messages = [{"role": "system", "content": "s"}, *turns("q1", "a1", "q2", "a2")]
    (sequence,) = load([{"messages": messages}]).train[0].sequences
    assert targets(chat, sequence) == ["a1<|end|>", "a2<|end|>"]
    assert sequence.tokens.tolist() == chat.tokenizer.encode(chat.render(messages).removesuffix("\n"))


def test_a_reply_of_weight_zero_is_masked_from_the_loss(load, chat):
    messages = turns("q1", "a1", "q2", "a2")
    messages[1]["weight"] = 0
    assert targets(chat, load([{"messages": messages}]).train[0].sequences[0]) == ["a2<|end|>"]


@pytest.mark.parametrize("template", ["{{ bos_token }}" + CHAT_TEMPLATE, None])
@pytest.mark.parametrize("row", [ROW, {"text": "a b"}])
def test_a_sequence_has_exactly_one_bos(load, template, row):
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token = "<answer>"
    bos = tokenizer.bos_token_id
    adds_bos = processors.TemplateProcessing(single="<answer> $A", special_tokens=[("<answer>", bos)])
    tokenizer.backend_tokenizer.post_processor = adds_bos
    tokens = load([row], chat=chat_with(template, tokenizer)).train[0].sequences[0].tokens.tolist()
    assert (tokens[0], tokens.count(bos)) == (bos, 1)


def test_no_token_spans_the_boundary_between_prompt_and_reply(load):
    chat = chat_with(None)
    assert len(chat.tokenizer.encode(" th")) == 1
    rows = [{"prompt": "in t", "completion": "h"}]
    sequence, generated = (
        load(rows, kind, chat=chat).train[0].sequences[0] for kind in ("replies", "prompts")
    )
    assert targets(chat, sequence) == ["h<|end|>"]
    assert sequence.tokens[: sequence.prompt_length].tolist() == generated.tokens.tolist()


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_a_reply_gains_no_space_from_a_sentencepiece_tokenizer(load, scheme):
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    bpe.decoder = decoders.Metaspace(prepend_scheme=scheme)
    trainer = trainers.BpeTrainer(vocab_size=0, special_tokens=["<|end|>", "<|start|>"], show_progress=False)
    bpe.train_from_iterator(["user assistant\nq b"], trainer)
    chat = chat_with(CHAT_TEMPLATE, PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<|end|>"))
    messages = turns("q", "a", "q", "b")
    (sequence,) = load([{"messages": messages}], chat=chat).train[0].sequences
    assert sequence.tokens.tolist() == chat.tokenizer.encode(chat.render(messages).removesuffix("\n"))
    played = EpisodeDriver(TranscriptFactory(chat, DataConfig(), None, None, []), Example(0, (), "q"))
    played.reply(chat.tokenizer.convert_tokens_to_ids(["a", "<|end|>"]))
    played.observe("b")
    assert played.added() and played.prompt() == played.oracle()


def test_a_template_that_rewrites_history_gives_one_sequence_per_turn(load):
    chat, messages = chat_with(THINKING), turns("q1", "a1", "q2", "a2")
    messages[1]["reasoning_content"] = "hm"
    train = load([{"messages": messages}], chat=chat).train
    first, second = train[0].sequences
    assert targets(chat, first) + targets(chat, second) == [
        "<think>hm</think>a1<|end|>",
        "<think></think>a2<|end|>",
    ]
    assert prompt_text(chat, second) == chat.render(messages[:3], generate=True)
    assert train.lengths.tolist() == [len(second.tokens)]


def test_with_thinking_off_the_empty_think_block_belongs_to_the_prompt(load):
    chat = chat_with(THINKING, enable_thinking=False)
    (sequence,) = load([ROW], chat=chat).train[0].sequences
    assert prompt_text(chat, sequence).endswith("assistant\n<think></think>")
    assert targets(chat, sequence) == ["a<|end|>"]


def test_reasoning_is_trained_on_even_if_the_template_strips_it_from_replies(load):
    template = CHAT_TEMPLATE.replace("content", "content.split('</think>')[-1]")
    chat = chat_with(template.replace("assistant\n", "assistant\n<think>"))
    (sequence,) = load([ROW | {"completion": "<think>hm</think>a"}], chat=chat).train[0].sequences
    assert prompt_text(chat, sequence).endswith("<think>")
    assert targets(chat, sequence) == ["hm</think>a<|end|>"]


@pytest.mark.parametrize("way", ["a if a is string else a | tojson", "a | tojson", "'' + a"])
@pytest.mark.parametrize("arguments", [{"x": 1}, '{"x": 1}'])
def test_tool_calls_are_supervised_and_results_are_not(load, way, arguments):
    chat, tools = chat_with(TOOLS.replace("ARGUMENTS", way)), [{"name": "look"}]
    (sequence,) = load([{"messages": calling(arguments), "tools": tools}], chat=chat).train[0].sequences
    assert targets(chat, sequence) == ['look{"x": 1}<|end|>', "a<|end|>"]
    # Some versions of transformers print a null content as "None".
    messages = [turn | {"content": turn.get("content") or ""} for turn in calling({"x": 1})]
    expected = chat_with(TOOLS.replace("ARGUMENTS", "a | tojson")).render(messages, tools)
    assert sequence.tokens.tolist() == chat.tokenizer.encode(expected.removesuffix("\n"))


def test_a_template_that_would_lose_tool_calls_is_refused(load):
    with pytest.raises(UserError, match="line 1: The chat template leaves out tool calls"):
        load([{"messages": calling({})}])


def test_decoding_keeps_special_tokens(chat):
    assert chat.decode(chat.encode(["<answer>4 ."])[0]) == "<answer>4 ."


def test_every_declared_eos_and_the_end_of_turn_are_stop_tokens(model_folder, tmp_path):
    shutil.copytree(model_folder, tmp_path, dirs_exist_ok=True)
    tiny_tokenizer(CHAT_TEMPLATE.replace("<|end|>", "<answer>")).save_pretrained(tmp_path)
    for name, eos in (("config.json", 7), ("generation_config.json", [8, 9])):
        (tmp_path / name).write_text(
            json.dumps(json.loads((tmp_path / name).read_text()) | {"eos_token_id": eos})
        )
    assert load_chat_tokenizer(ModelConfig(str(tmp_path)), DataConfig()).stop_ids == {0, 2, 7, 8, 9}


def test_a_base_model_takes_a_template_without_new_tokens(load, tmp_path):
    tokenizer = tiny_tokenizer(None)
    tokenizer.pad_token = None
    tokenizer.save_pretrained(tmp_path / "base")  # no config.json, as in an adapter's folder
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    (tmp_path / "chat.jinja").write_text(template)
    chat = load_chat_tokenizer(
        ModelConfig(str(tmp_path / "base")), DataConfig(chat_template=str(tmp_path / "chat.jinja"))
    )
    assert (chat.pad_id, chat.stop_ids) == (0, {0})
    assert targets(chat, load([ROW], chat=chat).train[0].sequences[0]) == [" a<|end|>"]
    chat.tokenizer.save_pretrained(tmp_path / "export")
    exported = AutoTokenizer.from_pretrained(tmp_path / "export")
    assert (exported.chat_template, len(exported)) == (template, len(tokenizer))


def test_without_a_template_prompt_and_reply_are_joined(load, model_folder):
    chat = load_chat_tokenizer(ModelConfig(str(model_folder)), DataConfig(chat_template="none"))
    data = load([ROW], chat=chat)
    assert chat.decode(data.train[0].sequences[0].tokens) == "qa<|end|>"
    assert "no chat template" in data.notes[-1]


@pytest.mark.parametrize(
    ("name", "message"), [("nobody/nothing", "Cannot load a tokenizer"), ("./nothing", "does not exist")]
)
def test_a_missing_model_raises_a_short_error(name, message):
    with pytest.raises(UserError, match=message) as error:
        load_chat_tokenizer(ModelConfig(name), DataConfig())
    assert len(str(error.value).splitlines()) <= 2


def test_a_model_folder_without_a_tokenizer_is_refused(model_folder, tmp_path):
    shutil.copy(model_folder / "config.json", tmp_path)
    with pytest.raises(UserError, match="tokenizer"):
        load_chat_tokenizer(ModelConfig(str(tmp_path)), DataConfig())


@pytest.mark.parametrize("expression", ["messages.__class__.__name__", "messages.append(1)"])
def test_a_chat_template_runs_in_the_jinja_sandbox_for_every_row(expression):
    chat = chat_with(f"{{{{ {expression} if messages[0].content == 'q' }}}}{CHAT_TEMPLATE}")
    for _ in range(2):
        with pytest.raises(UserError, match="unsafe"):
            chat.render(turns("q"))

"""Tiny random models and a tokenizer for them, so that the tests download nothing."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
CORPUS = "user assistant system Which city does this note mention? Answer with one word. The the a in of to"
VOCABULARY = 300

SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}
DELTA = SHAPE | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
ARCHITECTURES = {
    "llama": ("llama", SHAPE | {"tie_word_embeddings": True, "attention_dropout": 0.5}),
    "qwen3": ("qwen3", SHAPE | {"head_dim": 16}),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 2048}),
    "windowed": ("mistral", SHAPE | {"sliding_window": 5}),
    "capped": (
        "gemma2",
        SHAPE
        | {"head_dim": 8, "sliding_window": 6, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.5},
    ),
    "sinks": (
        "gpt_oss",
        SHAPE
        | {"head_dim": 8, "sliding_window": 5, "num_local_experts": 4, "num_experts_per_tok": 2}
        | {"max_position_embeddings": 131072},  # what its default RoPE scaling is for
    ),
    "shared_keys": (
        "gemma4_text",
        SHAPE
        | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
        | {"num_kv_shared_layers": 2, "head_dim": 8, "global_head_dim": 16, "sliding_window": 5}
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY},
    ),
    "scaled": ("granite", SHAPE | {"logits_scaling": 4.0}),
    "alibi": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "convolutional": ("lfm2", SHAPE | {"layer_types": ["conv", "full_attention"]}),
}
HYBRIDS = {
    "lfm2": ("lfm2", SHAPE | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}),
    "qwen3_5": ("qwen3_5_text", DELTA),
    "qwen3_next": (
        "qwen3_next",
        DELTA
        | {"num_experts": 4, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    ),
    "granite4": (
        "granitemoehybrid",
        SHAPE
        | {"num_hidden_layers": 3, "layer_types": DELTA["layer_types"]}
        | {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}
        | {"num_local_experts": 0, "shared_intermediate_size": 48},
    ),
    "nemotron_h": (
        "nemotron_h",
        {name: value for name, value in SHAPE.items() if name != "num_hidden_layers"}
        | {"layers_block_type": ["linear_attention", "full_attention", "mlp", "linear_attention"]}
        | {"head_dim": 8, "mamba_num_heads": 4, "mamba_head_dim": 12, "ssm_state_size": 8}
        | {"n_groups": 2, "chunk_size": 16, "time_step_limit": (0.05, 2.0)},
    ),
}


def tiny_tokenizer(chat_template=CHAT_TEMPLATE):
    """Byte-level BPE whose pad token is its EOS, `<|end|>` (id 0)."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|end|>", "<|start|>", "<answer>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([CORPUS], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token="<|end|>", pad_token="<|end|>", chat_template=chat_template
    )


def tiny_model(name="llama", seed=0, **changes):
    """Return a random model with weights large enough that attention, and so any leak, matters."""
    model_type, settings = (ARCHITECTURES | HYBRIDS).get(name, (name, SHAPE))
    common = {"vocab_size": VOCABULARY, "initializer_range": 0.2, "eos_token_id": 0, "bos_token_id": None}
    config = AutoConfig.for_model(model_type, **(common | {"pad_token_id": None} | settings | changes))
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for layer in model.modules():
        if hasattr(layer, "A_log") and hasattr(layer, "dt_bias"):  # so that a state lasts tens of tokens
            layer.A_log.data.uniform_(-4, -2)
            layer.dt_bias.data.uniform_(-1, 0)
            layer.conv1d.weight.data.normal_(std=0.5)
    return model


def save_tiny(folder, name="llama", chat_template=CHAT_TEMPLATE, **changes):
    tiny_model(name, **changes).save_pretrained(folder)
    tiny_tokenizer(chat_template).save_pretrained(folder)
    return folder


def without_an_end(model):
    """Makes <|end|> one of 40 tokens that pretraining never saw."""
    rows = model.get_output_embeddings().weight.data
    rows[-40:] = rows[0] + 1e-4 * torch.randn(40, rows.shape[1])
    return model


def publish(model, cache, repository, commit):
    """Makes `model` the repository's `main` in a Hub cache, and returns its snapshot."""
    folder = cache / f"models--{repository.replace('/', '--')}"
    model.save_pretrained(snapshot := folder / "snapshots" / commit)
    tiny_tokenizer().save_pretrained(snapshot)
    (folder / "refs").mkdir(exist_ok=True)
    (folder / "refs" / "main").write_text(commit)
    return snapshot

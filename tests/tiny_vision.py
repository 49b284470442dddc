"""Tiny random vision-language models with their processors, and the stock model as their oracle."""

import copy
import io
import json

import torch
import transformers
from PIL import Image

from padless.chat.tokenizer import load_chat_tokenizer
from padless.config import DataConfig, ModelConfig
from padless.model.vision import self_check
from tests.tiny import ARCHITECTURES, DELTA, SHAPE, VOCABULARY, tiny_tokenizer

FAMILIES = ("idefics3", "smolvlm", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "mistral3")
VISION_VOCABULARY = VOCABULARY + 20
TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}TAG{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

TEXT = SHAPE | {"vocab_size": VISION_VOCABULARY, "initializer_range": 0.2, "head_dim": 8}
TEXT |= {"eos_token_id": 0, "bos_token_id": None, "pad_token_id": None}
VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT |= {"image_size": 16, "patch_size": 4, "initializer_range": 0.2}
QWEN_VIT = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
QWEN_VIT |= {"num_position_embeddings": 16, "patch_size": 4, "initializer_range": 0.2}
MROPE = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 10.0}
TILES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
TILE_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
TILE_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
QWEN_PIXELS = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4}
QWEN_PIXELS |= {"size": {"shortest_edge": 64, "longest_edge": 1024}}
QWEN_TAG = "<|vision_start|><|image_pad|><|vision_end|>"
GEMMA_TOKENS = ["<image_soft_token>", "<start_of_image>", "<end_of_image>", "<|video|>"]
GEMMA_TOKENS += ["<|audio|>", "<|audio>", "<audio|>"]
GEMMA_NAMES = ["image", "boi", "eoi", "video", "audio", "boa", "eoa"]
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}

# For each family: its special tokens with the placeholder first, what its chat template writes for an image,
# its config, its image processor's config, and its processor's.
SETTINGS = {
    "idefics3": (
        TILE_TOKENS,
        "<image>",
        {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VIT},
        TILES | {"image_processor_type": "Idefics3ImageProcessor"},
        {"image_seq_len": 4},
    ),
    "smolvlm": (
        TILE_TOKENS,
        "<image>",
        {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VIT},
        TILES | {"image_processor_type": "SmolVLMImageProcessor"},
        {"image_seq_len": 4},
    ),
    "qwen3_vl": (
        QWEN_TOKENS,
        QWEN_TAG,
        {
            "text_config": TEXT | {"rope_parameters": MROPE, "num_hidden_layers": 3},
            "vision_config": QWEN_VIT | {"deepstack_visual_indexes": [0, 1]},
        },
        QWEN_PIXELS,
        {},
    ),
    "qwen3_5": (
        QWEN_TOKENS,
        QWEN_TAG,
        {"text_config": TEXT | DELTA | {"rope_parameters": MROPE, "head_dim": 32}, "vision_config": QWEN_VIT},
        QWEN_PIXELS,
        {},
    ),
    "gemma3": (
        GEMMA_TOKENS,
        "<start_of_image>",
        {"text_config": TEXT | WINDOWS, "vision_config": VIT | {"vision_use_head": False}}
        | {"mm_tokens_per_image": 16},
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}},
        {"image_seq_length": 16},
    ),
    "gemma4": (
        GEMMA_TOKENS,
        "<image_soft_token>",
        {
            "text_config": TEXT
            | ARCHITECTURES["shared_keys"][1]
            | {"vocab_size_per_layer_input": VISION_VOCABULARY, "pad_token_id": 2}
            | {"use_bidirectional_attention": "vision"},
            "vision_config": {key: VIT[key] for key in VIT.keys() - {"image_size"}}
            | {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2}
            | {"position_embedding_size": 80},
        },
        {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "pooling_kernel_size": 2}
        | {"max_soft_tokens": 70},
        {},
    ),
    "mistral3": (
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "[IMG]",
        {
            "text_config": TEXT | {"model_type": "mistral", "sliding_window": None},
            "vision_config": VIT | {"model_type": "pixtral", "head_dim": 8, "image_size": 32},
        },
        {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 32}, "patch_size": 4},
        {"patch_size": 4, "spatial_merge_size": 2},
    ),
}


def save_tiny_vision(folder, family="idefics3", seed=0, **text_changes):
    """Write a model whose weights are large enough that every pixel matters, and return its folder."""
    tokens, tag, settings, pixels, processor = copy.deepcopy(SETTINGS[family])
    tokenizer = tiny_tokenizer(TEMPLATE.replace("TAG", tag))
    tokenizer.add_tokens(tokens, special_tokens=True)
    ids = tokenizer.convert_tokens_to_ids(tokens)
    settings["text_config"] |= text_changes
    settings["image_token_index" if family in ("gemma3", "mistral3") else "image_token_id"] = ids[0]
    if family.startswith("qwen"):
        settings |= dict(zip(["vision_start_token_id", "vision_end_token_id", "video_token_id"], ids[1:]))
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if "connector" in name or "projector" in name or "embed_vision" in name:
            weight.data.normal_(std=0.3)  # Gemma 3's projection starts as zeros
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if family.startswith("gemma"):
        names = {f"{name}_token": token for name, token in zip(GEMMA_NAMES, tokens)}
        file = folder / "tokenizer_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | names))
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    (folder / "processor_config.json").write_text(json.dumps(processor))
    return folder


def noise_png(seed, size=(24, 16)):
    """Return the bytes of a PNG file of random pixels, `size[0]` wide."""
    return self_check.noise_png(seed, size)


def load_chat(folder):
    return load_chat_tokenizer(ModelConfig(str(folder)), DataConfig())


class StockModel:
    """transformers' own multimodal model and processor, one sequence at a time, from text and pixels.

    padless only constructs the processor, since `AutoProcessor` needs torchvision for most families.
    """

    def __init__(self, folder):
        self.processor = load_chat(folder).images.processor.processor
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, attn_implementation="eager", dtype=torch.float32
        )

    def inputs(self, content):
        """Return the processor's tensors for one user message: a list of strings and image files' bytes."""
        parts = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image"} for x in content]
        images = [Image.open(io.BytesIO(x)).convert("RGB") for x in content if isinstance(x, bytes)]
        messages = [{"role": "user", "content": parts}]
        text = self.processor.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        return dict(self.processor(text=[text], images=[images] if images else None, return_tensors="pt"))

    def logprobs(self, content, reply_ids):
        """Return the differentiable log-prob of each token of a reply to the user message `content`."""
        inputs, reply = self.inputs(content), torch.tensor([list(reply_ids)])
        tails = {"input_ids": reply, "attention_mask": torch.ones_like(reply)}
        tails |= dict.fromkeys(["token_type_ids", "mm_token_type_ids"], torch.zeros_like(reply))
        inputs |= {name: torch.cat([inputs[name], tails[name]], 1) for name in tails.keys() & inputs.keys()}
        logits = self.model(**inputs, use_cache=False).logits[0, -reply.shape[1] - 1 : -1]
        return logits.log_softmax(-1).gather(1, reply.T)[:, 0]

"""An image's tokens, found from its size alone, are those that the model's processor gives it."""

import numpy as np
import pytest
from PIL import Image

from padless.chat.tokenizer import load_chat_tokenizer
from padless.config import DataConfig, ModelConfig
from padless.errors import UserError
from tests.tiny_vision import FAMILIES, load_chat, noise_png, save_tiny_vision


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_tiny_vision(tmp_path_factory.mktemp("qwen"), "qwen3_vl")


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"qwen3_5"}))
def test_sizes_that_scale_alike_share_one_run_of_the_processor(family, tmp_path):
    processor = load_chat(save_tiny_vision(tmp_path, family)).images.processor
    sizes = set(map(tuple, np.random.default_rng(0).integers(8, 70, (40, 2)).tolist()))
    for size in sizes:
        ids = processor.pixel_inputs(Image.new("RGB", size))["input_ids"][0].tolist()
        assert processor.processor.tokenizer.encode(processor.shape(size).text) == ids
        assert processor.shape(size) == processor.measure(size)
    assert len({id(processor.shape(size)) for size in sizes}) < 0.75 * len(sizes)


def test_image_kwargs_reach_the_processor_and_unknown_ones_are_refused(qwen):
    def count_tokens(**kwargs):
        chat = load_chat_tokenizer(ModelConfig(str(qwen)), DataConfig(image_kwargs=kwargs))
        return chat.images.processor.shape((64, 64)).num_tokens

    assert (count_tokens(), count_tokens(max_pixels=256), count_tokens(size={"longest_edge": 256})) == (
        16,
        4,
        4,
    )
    with pytest.raises(UserError, match=r"has max_pixel, but .* max_pixels"):
        count_tokens(max_pixel=256)


def test_a_placeholder_in_an_earlier_reply_stays_an_ordinary_token(qwen):
    chat = load_chat(qwen)
    first, second = (chat.images.mark(noise_png(seed)) for seed in (0, 1))

    def tokenise(reply):
        turns = ("user", first), ("assistant", reply), ("user", second)
        return np.array(chat.encode([chat.render([{"role": r, "content": c} for r, c in turns])])[0])

    spelled, plain = tokenise("<|image_pad|>"), tokenise("a")
    assert spelled[spelled != plain].tolist() == [chat.images.processor.placeholder_id]


def test_an_old_transformers_is_named_as_the_reason_for_refusing_images(tmp_path, monkeypatch):
    chat = load_chat(save_tiny_vision(tmp_path))
    monkeypatch.setattr("transformers.__version__", "5.17.0")
    with pytest.raises(UserError, match=r"Images need transformers 5\.27 or later, not 5\.17\.0"):
        chat.images.require_support()

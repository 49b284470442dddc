"""Fixtures that load data, shared by `tests/data` and `tests/chat`."""

import json
from functools import partial

import pytest

from padless.chat.tokenizer import load_chat_tokenizer
from padless.config import ColumnsConfig, DataConfig, ModelConfig, RunConfig
from padless.data.load import load_data, load_mix


@pytest.fixture(scope="session")
def chat(model_folder):
    return load_chat_tokenizer(ModelConfig(str(model_folder)), DataConfig())


@pytest.fixture
def load(chat, tmp_path):
    """Return a function that loads a list of rows, the content of a file called `name`, or a path."""

    def load(content, kind="replies", *, name="rows.jsonl", chat=chat, max_length=512, columns=None, **keys):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = content
        if isinstance(content, str | bytes):
            path = tmp_path / name
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        config = DataConfig(source="file", path=str(path), columns=ColumnsConfig(**columns or {}), **keys)
        read = partial(load_data, chat=chat, kind=kind, seed=0, max_length=max_length)
        return load_mix(RunConfig(data=config).data_sources, read) if config.eval_fraction else read(config)

    return load

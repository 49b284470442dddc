"""Measure the peak memory of tokenising a dataset of images and reading all of it back, at two sizes.

    python benchmarks/image_memory.py [--model NAME]

It loads a model's tokenizer and processor, but no weights. Each measurement runs in a process of its own.
"""

import io
import json
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import build_parser, print_table
from PIL import Image

from padless.chat.tokenizer import load_chat_tokenizer
from padless.config import DataConfig, ModelConfig
from padless.data.load import load_data
from padless.images.identity import image_keys

COUNTS = 1_000, 10_000
ROWS_PER_GROUP = 100  # as in the Hub's Parquet files of images
TEXT = {"prompt": "What is in this picture?", "completion": "Noise."}


def draw_jpeg(seed: int) -> bytes:
    """Return a JPEG file of noise, of about 30 kB and of a random size."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(0, 256, (*rng.integers(150, 300, 2), 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def write_datasets(folder: Path, count: int) -> dict[str, Path]:
    """Write the same images as files beside a JSONL file, and as bytes in a Parquet file."""
    paths = {"Paths in JSONL": folder / "rows.jsonl", "Bytes in Parquet": folder / "rows.parquet"}
    lines, table = paths.values()
    lines.write_text("".join(json.dumps(TEXT | {"image": f"{n}.jpg"}) + "\n" for n in range(count)))
    with pq.ParquetWriter(table, pa.Table.from_pylist([TEXT | {"image": b""}]).schema) as writer:
        for start in range(0, count, ROWS_PER_GROUP):
            files = {n: draw_jpeg(n) for n in range(start, start + ROWS_PER_GROUP)}
            for n, data in files.items():
                (folder / f"{n}.jpg").write_bytes(data)
            writer.write_table(pa.Table.from_pylist([TEXT | {"image": data} for data in files.values()]))
    return paths


def measure(model: str, path: Path) -> tuple[float, float]:
    """Return the process's peak memory in MiB, and the CPU seconds that tokenising took."""
    os.environ["PADLESS_CACHE"] = str(path.with_suffix(".cache"))
    data = DataConfig("file", path=str(path))
    chat = load_chat_tokenizer(ModelConfig(model), data)
    chat.images.require_support()
    start = time.process_time()
    examples = load_data(data, chat, "replies", seed=0, max_length=10**5).train
    seconds = time.process_time() - start
    for example in examples:
        for key in image_keys(example.sequences[0].tokens):
            chat.images.store.read(key)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, seconds


def measure_all(model: str) -> Iterator[list[str]]:
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as folder:
            for name, path in write_datasets(Path(folder), count).items():
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    memory, seconds = process.submit(measure, model, path).result()
                yield [name, f"{count:,}", f"{memory:,.0f}", f"{seconds:.1f}"]


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    print_table(["Images as", "Images", "Peak MiB", "CPU seconds"], measure_all(parser.parse_args().model))

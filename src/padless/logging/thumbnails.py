"""The images of logged samples: a description in the log's line, and for a few of them a small JPEG file."""

import io
import re
from pathlib import Path
from typing import Any

from padless.chat.images import to_parts
from padless.images.identity import MARKER_START, format_key, marked_keys
from padless.images.store import ImageStore
from padless.logging.files import EVAL_SAMPLES, SAMPLES, log_write_errors

Sample = dict[str, Any]  # a line of samples.jsonl or eval_samples.jsonl

FOLDER = "thumbnails"
SIZE = 384  # pixels, on the longer side
NUM_SAMPLES_SHOWN = 4  # the report shows this many of a run's last completions,
NUM_EPISODES_SHOWN = 3  # or one episode for each of this many rows
MAX_PER_BATCH = 48
MAX_TRAINING_FILES = 2000  # beyond this, the oldest are deleted


def describe_images(samples: list[Sample], store: ImageStore) -> list[Sample]:
    """Return a batch's samples with each image as a content part that has its `id`, `width` and `height`.

    The samples that a report would show also get `thumbnails`, for `save_thumbnails`. They are made now,
    because a screenshot leaves the store with its episode.
    """
    if not store:
        return samples

    def describe(key: int) -> dict[str, Any]:
        width, height = store[key].size
        return {"type": "image", "id": format_key(key), "width": width, "height": height}

    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(convert, value))
        if isinstance(value, dict) and "reply" in value:  # an agent's call
            return value | {"messages": convert(value["messages"])}
        if MARKER_START not in (content := value if isinstance(value, str) else value["content"]):
            return value
        keys.extend(marked_keys(content))
        parts = {"content": to_parts(content, describe)}
        return [{"role": "user"} | parts] if isinstance(value, str) else value | parts

    described, keys_by_sample = [], []
    for sample in samples:
        keys: list[int] = []
        described.append(
            sample | {n: convert(sample[n]) for n in ("prompt", "messages", "calls") if n in sample}
        )
        keys_by_sample.append(keys)
    made: set[int] = set()
    for index in _find_shown(samples):
        new = [key for key in dict.fromkeys(keys_by_sample[index]) if key not in made]
        new = new[: min(MAX_PER_BATCH // NUM_EPISODES_SHOWN, MAX_PER_BATCH - len(made))]
        if new:
            described[index]["thumbnails"] = {format_key(key): _make_thumbnail(store, key) for key in new}
            made.update(new)
    return described


def save_thumbnails(samples: list[Sample], run_folder: Path, log: str) -> None:
    """Move the `thumbnails` out of samples that go to the file `log`, and into the run's folder."""
    files = {name: file for sample in samples for name, file in sample.pop("thumbnails", {}).items()}
    if not files:
        return
    with log_write_errors(folder := run_folder / FOLDER / Path(log).stem):
        folder.mkdir(parents=True, exist_ok=True)
        for name, file in files.items():
            (folder / f"{name}.jpg").write_bytes(file)
        if log == SAMPLES:  # evaluations keep theirs, since the report shows the first one too
            for old in sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime)[:-MAX_TRAINING_FILES]:
                old.unlink()


def find_thumbnail(run_folder: Path, part: dict[str, Any]) -> Path | None:
    """Return the thumbnail of a logged image part, or None if the run kept none."""
    if not re.fullmatch("[0-9a-f]{12}", name := str(part.get("id"))):
        return None
    paths = (run_folder / FOLDER / Path(log).stem / f"{name}.jpg" for log in (EVAL_SAMPLES, SAMPLES))
    return next(filter(Path.is_file, paths), None)


def _find_shown(samples: list[Sample]) -> list[int]:
    """Return the positions of the first sample of each of the first few rows, and of the last few samples."""
    firsts: dict[Any, int] = {}
    for position, sample in enumerate(samples):
        firsts.setdefault(sample["index"], position)
    return [*list(firsts.values())[:NUM_EPISODES_SHOWN], *range(len(samples))[-NUM_SAMPLES_SHOWN:]]


def _make_thumbnail(store: ImageStore, key: int) -> bytes:
    image = store.open(key)
    image.thumbnail((SIZE, SIZE))
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()

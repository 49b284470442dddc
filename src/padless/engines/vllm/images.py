"""Sends a vLLM server the images in a prompt, each once, and then names them by the server's hash.

If a request carries image files, vLLM expands the placeholders in its ids, and takes one that the policy has
sampled for an image. So an image is first uploaded in a request whose completion is thrown away. The real
requests then have training's exact ids, and say at which of them each image lies. The upload continues the
real prompt, so its prefill is in the server's prefix cache when they arrive.
"""

import asyncio
import io
import json
import shlex
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from PIL import Image

from padless.batch import Tokens
from padless.chat.images import ChatImages
from padless.engines.vllm.client import ImagePrompt, RequestRefused, VllmClient
from padless.errors import UserError
from padless.images.decode import encode_image, to_data_url
from padless.images.identity import image_keys, split_image_ids, to_placeholders
from padless.layout.microbatch import Positions


class UploadedImage(NamedTuple):
    """An image that a server has cached, and the span of tokens that its processor expands the image to."""

    hash: str
    length: int  # of the span, with its delimiters
    placeholders: Positions  # the indices in the span that receive the image's features


class ImageUploader:
    """Uploads images to one server, and remembers which of them it has."""

    def __init__(self, server: VllmClient, images: ChatImages) -> None:
        self._server, self._images = server, images
        self._uploaded: dict[int, UploadedImage] = {}  # by key
        self._locks = WeakValueDictionary[int | None, asyncio.Lock]()
        self._has_checked_server = False
        self._num_delimiters = 0  # before the first placeholder of the latest image

    async def prepare(self, prompt: Tokens, adapter: bool) -> ImagePrompt:
        """Return a prompt in the server's form, after uploading any of its images that the server lacks."""
        at = np.flatnonzero(prompt < 0)
        keys, indices = split_image_ids(prompt[at])
        firsts = np.flatnonzero(indices == 0)
        earlier: list[tuple[UploadedImage, Positions]] = []
        for key, positions in zip(keys[firsts].tolist(), np.split(at, firsts[1:])):
            async with self._locks.setdefault(key, asyncio.Lock()):  # a group waits for one upload
                if key not in self._uploaded:
                    self._uploaded[key] = await self._upload(key, prompt[: positions[0]], earlier, adapter)
                image = self._uploaded[key]
            if not np.array_equal(image.placeholders - image.placeholders[0], positions - positions[0]):
                width, height = self._images.store[key].size
                raise UserError(
                    f"The vLLM server at {self._server.url} lays out an image of {width} x {height} pixels "
                    f"in {len(image.placeholders):,} tokens, and training lays it out differently, in "
                    f"{len(positions):,}. {self._settings_advice()}"
                )
            earlier.append((image, positions))
        return self._to_image_prompt(prompt, earlier)

    def forget(self, prompt: Tokens | None = None) -> None:
        """Upload a prompt's images, or all images, again when they are next needed."""
        for key in list(self._uploaded) if prompt is None else image_keys(prompt):
            self._uploaded.pop(key, None)

    async def _upload(
        self, key: int, before: Tokens, earlier: list[tuple[UploadedImage, Positions]], adapter: bool
    ) -> UploadedImage:
        """Upload an image. `before` has the ids up to its first placeholder, with the images `earlier`."""
        await self._check_server()
        processor, text_start = self._images.processor, int(earlier[-1][1][-1]) + 1 if earlier else 0
        tag_id = processor.processor.tokenizer.convert_tokens_to_ids(processor.tag)
        # The server writes the delimiters again. If these ids are not the real ones, that costs only a
        # prefill, but they must have no other tag for the server to expand.
        text = before[text_start : max(text_start, len(before) - self._num_delimiters)]
        context = np.concatenate([before[:text_start], np.where(text == tag_id, 0, text)])
        ids, features = self._to_image_prompt(context, earlier)
        url = await asyncio.to_thread(self._data_url, key)
        try:
            reply = await self._server.upload_image(ImagePrompt([*ids, tag_id], features), url, adapter)
        except RequestRefused as error:
            if error.status in (404, 500):  # which a restart or a miss in the server's cache also gives
                raise
            raise UserError(
                f"The vLLM server at {self._server.url} refused an image: {error.reason}. Start it with "
                "`padless serve`, without --language-model-only or a --limit-mm-per-prompt for images."
            ) from None
        span = reply["mm_placeholders"]["image"][-1]
        placeholders = np.flatnonzero(span["is_embed"] or [True] * span["length"])
        self._num_delimiters = int(placeholders[0])
        return UploadedImage(reply["mm_hashes"]["image"][-1], span["length"], placeholders)

    def _to_image_prompt(self, prompt: Tokens, images: list[tuple[UploadedImage, Positions]]) -> ImagePrompt:
        spans, stop = [], 0
        for image, positions in images:
            offset = int(positions[0] - image.placeholders[0])
            # The tokenizer may have merged the delimiters of adjacent images, and spans must not overlap.
            start, stop = max(offset, stop), min(offset + image.length, len(prompt))
            is_embed = (prompt[start:stop] < 0).tolist()
            spans.append({"offset": start, "length": stop - start, "is_embed": is_embed})
        hashes = [image.hash for image, _ in images]
        features = {"mm_hashes": {"image": hashes}, "mm_placeholders": {"image": spans}} if images else None
        return ImagePrompt(to_placeholders(prompt, self._images.processor.placeholder_id).tolist(), features)

    def _data_url(self, key: int) -> str:
        """Return an image's own file if any reader gets training's pixels from it, or else those as a PNG."""
        store = self._images.store
        header = Image.open(io.BytesIO(store.read(key)))
        is_plain = header.mode == "RGB" and not header.info.keys() & {
            "transparency",
            "icc_profile",
            "exif",
            "xmp",
        }
        if is_plain and header.format in ("JPEG", "PNG"):
            return store.data_url(key)
        return to_data_url(encode_image(store.open(key)), "image/png")

    async def _check_server(self) -> None:
        """Check, before the first upload, that the server caches images and has the run's image settings."""
        async with self._locks.setdefault(None, asyncio.Lock()):
            if not self._has_checked_server:
                with suppress(RequestRefused):  # the route fails in an environment without pip
                    self._check_config(await self._server.config())
                self._has_checked_server = True

    def _check_config(self, config: dict[str, Any]) -> None:
        subject, parallel = f"The vLLM server at {self._server.url}", config["parallel_config"]
        settings = config["model_config"].get("multimodal_config")
        if not settings or settings["language_model_only"]:
            raise UserError(
                f"{subject} has no vision tower. Start it without --language-model-only, which `padless "
                "serve` passes under engine.transfer=nccl, and set engine.transfer=auto."
            )
        has_one_engine = parallel["data_parallel_size"] == parallel["_api_process_count"] == 1
        has_cache = settings["mm_processor_cache_gb"] > 0 and settings["mm_processor_cache_type"] == "lru"
        if not (has_one_engine and has_cache):
            raise UserError(
                f"{subject} cannot keep images between requests. Start it with the default "
                "--mm-processor-cache-gb and --mm-processor-cache-type, and without data parallelism or "
                "--api-server-count. For several replicas, list a port for each in engine.url."
            )
        if (given := settings["mm_processor_kwargs"] or {}) != self._images.processor.kwargs:
            raise UserError(f"{subject} prepares images with {json.dumps(given)}. {self._settings_advice()}")

    def _settings_advice(self) -> str:
        flag = shlex.quote(json.dumps(self._images.processor.kwargs))
        return (
            f"Start it on the run's model with --mm-processor-kwargs {flag}, which is the run's "
            "data.image_kwargs, as `padless serve` does."
        )

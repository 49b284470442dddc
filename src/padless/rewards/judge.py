"""`reward=judge`: has a language model on an OpenAI-compatible server grade each completion."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor, wait
from functools import lru_cache
from typing import Any, TypeVar
from urllib.parse import urlsplit

import openai
from PIL import Image

from padless.batch import Completion, Example
from padless.chat.fields import is_null, normalise_name
from padless.chat.images import to_parts
from padless.chat.readable import as_text
from padless.config import RewardConfig
from padless.envs.run_context import RunContext
from padless.errors import UserError, first_line
from padless.images.decode import encode_image, to_data_url
from padless.images.identity import MARKER_START, marked_keys, without_markers
from padless.parallel.loopback import is_loopback
from padless.rewards.base import POLL_SECONDS, AnnotatedScore, ScoringAborted, ShouldStop
from padless.rewards.judge_prompt import JudgePrompt, NoVerdict, build_prompt, template_fields
from padless.rewards.reply import ReplyExtractor, dialogue_before
from padless.terminal import printable, show_progress, warn

T = TypeVar("T")
CACHED_IMAGES = 16  # a prompt's completions are graded one after another
# The `openai` package adds headers from variables such as OPENAI_ORG_ID and OPENAI_CUSTOM_HEADERS. Those are
# meant for OpenAI, so other servers get only these.
PLAIN_HEADERS = frozenset(
    {"host", "accept", "accept-encoding", "connection", "content-length", "content-type", "user-agent"}
)


class JudgeServer:
    """The judge's server, with the key that it may be sent."""

    def __init__(self, config: RewardConfig) -> None:
        self.config, url = config, urlsplit(str(config.url))
        self._is_local = is_loopback(str(url.hostname))
        self._is_openai = (url.scheme, url.netloc) == ("https", "api.openai.com")
        self.key_variable = config.api_key_env or ("OPENAI_API_KEY" if self._is_openai else None)
        self._key = os.environ.get(self.key_variable or "", "").strip()
        if self.key_variable and not (self._key and self._key.isascii() and self._key.isprintable()):
            # The value of `api_key_env` is not shown, in case it is the key itself.
            variable = f"that {config.key('api_key_env')} names" if config.api_key_env else self.key_variable
            raise UserError(f"The environment variable {variable} must hold the judge's API key.")

    def connect(self) -> openai.AsyncOpenAI:
        """Return a client that follows no redirect, and reaches a server on this machine without a proxy."""
        http_client = openai.DefaultAsyncHttpxClient(
            follow_redirects=False, trust_env=not self._is_local, event_hooks={"request": [self._set_headers]}
        )
        return openai.AsyncOpenAI(
            base_url=self.config.url,
            api_key="unused",  # or the package would read OPENAI_API_KEY
            timeout=self.config.timeout,
            max_retries=self.config.max_retries,
            http_client=http_client,
        )

    async def ask(self, client: openai.AsyncOpenAI, content: Any) -> tuple[str, bool]:
        """Return the answer to one message, and whether it was cut off. Raise `NoVerdict` without one."""
        config = self.config
        try:
            response = await client.chat.completions.create(
                model=str(config.model),
                messages=[{"role": "user", "content": content}],
                extra_body=config.request,
            )
            choice = response.choices[0]
            return self._hide_key(choice.message.content or ""), choice.finish_reason == "length"
        except openai.APIStatusError as error:
            detail = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
            detail = first_line(Exception(self._hide_key(str(detail or "no reason")))).rstrip(".")
            raise NoVerdict(f"it answered {error.status_code}", detail, error.status_code) from None
        except openai.APITimeoutError:
            raise NoVerdict(f"it took over {config.key('timeout')}={config.timeout} s") from None
        except openai.APIConnectionError as error:
            detail = self._hide_key(first_line(error.__cause__ or error)).rstrip(".")
            raise NoVerdict("it cannot be reached", detail) from None
        except (openai.APIError, ValueError, AttributeError, TypeError, LookupError):
            # The package does not validate a response, so a web page or other JSON fails when it is read.
            raise NoVerdict("its answer is not a chat completion") from None

    async def check(self) -> None:
        """Send one short request, and raise a `UserError` if it fails."""
        async with self.connect() as client:
            try:
                await self.ask(client, "Answer with the word OK.")
            except NoVerdict as failure:
                raise self.explain(failure) from None

    async def check_sight(self) -> None:
        """Send one request with an image, and raise a `UserError` if the server refuses it."""
        image = _image_part(Image.new("RGB", (64, 64), "white"))
        async with self.connect() as client:
            try:
                await self.ask(client, [image, {"type": "text", "text": "Answer with the word OK."}])
            except NoVerdict as failure:
                config = self.config
                raise UserError(
                    printable(
                        f"The prompts have images, but the judge {config.model} fails on a request with one: "
                        f"{failure}. Choose a judge that sees images, or write a {config.key('prompt')} that "
                        "has {completion} and not {prompt}."
                    )
                ) from None

    def explain(self, failure: NoVerdict) -> UserError:
        """Return the error that stops the run, with the setting that is most likely to be wrong."""
        config = self.config
        if failure.status not in (401, 403):
            advice = f"Check {config.key('url')}, which usually ends in /v1, and {config.key('model')}."
            advice += f" Check {config.key('request')} too." if config.request else ""
        elif self.key_variable:
            advice = f"Check the key in {self.key_variable}."
        else:
            advice = f"No key was sent. Set {config.key('api_key_env')} to the variable that holds it."
        return UserError(
            printable(f"Cannot use the judge {config.model} at {config.url}: {failure}. {advice}")
        )

    async def _set_headers(self, request: Any) -> None:
        if not self._is_openai:
            for name in set(request.headers) - PLAIN_HEADERS:
                del request.headers[name]
        if self._key:
            request.headers["authorization"] = f"Bearer {self._key}"

    def _hide_key(self, text: str) -> str:
        # A placeholder such as "1" or "EMPTY" is no secret, and may be part of a verdict.
        return text.replace(self._key, "<key>") if len(self._key) > 5 else text


class JudgeReward:
    """Scores a completion from 0 to 1 by a judge's verdict. Creating it checks that the judge answers."""

    def __init__(self, config: RewardConfig, context: RunContext) -> None:
        self.config, self.context = config, context
        self.extractor, self.server = ReplyExtractor(context.chat), JudgeServer(config)
        self._template = str(config.prompt)
        self._columns = sorted(template_fields(self._template) - {"prompt", "completion"})
        self._warned: set[str] = set()
        self._sees_images = False  # whether that has been checked
        # The judge gets the pixels that the policy saw, whatever the file's format, rotation or transparency.
        self._image_part = lru_cache(CACHED_IMAGES)(lambda key: _image_part(context.images.store.open(key)))
        with show_progress(f"Waiting for the judge at {config.url}"):
            _run(self.server.check(), lambda: False)

    def check(self, example: Example) -> None:
        self._read_columns(example)

    def __call__(
        self, completions: list[Completion], stop: ShouldStop, steps_done: int = 0
    ) -> list[AnnotatedScore | None]:
        prompts = [self._build_prompt(completion) for completion in completions]
        if not self._sees_images and any(prompt and MARKER_START in prompt.text for prompt in prompts):
            _run(self.server.check_sight(), stop)
            self._sees_images = True
        # Equal completions share one verdict, so the judge's randomness cannot rank one above the other.
        scores = _run(self._grade_all([*filter(None, dict.fromkeys(prompts))]), stop)
        return [scores[prompt] if prompt else None for prompt in prompts]

    def _read_columns(self, example: Example) -> dict[str, str] | None:
        """Return the columns that the judge's prompt names, as text, or None if one is null or empty."""
        row = {normalise_name(name): value for name, value in example.row.items()}
        for name in self._columns:
            if name not in row:
                label = self.config.key("prompt")
                raise self.context.missing_column_error(label, name, example, ("prompt", "completion"))
        values = {name: row[name] for name in self._columns}
        if any(is_null(value) or value in ("", []) for value in values.values()):
            return None
        return {name: self._with_known_images(as_text(value)) for name, value in values.items()}

    def _with_known_images(self, text: str) -> str:
        """Return a column's text, made plain if it only looks as if it held an image."""
        is_real = all(key in self.context.images.store for key in marked_keys(text))
        return text if is_real else without_markers(text)

    def _build_prompt(self, completion: Completion) -> JudgePrompt | None:
        if (columns := self._read_columns(completion.example)) is None:
            return None
        messages, reply = dialogue_before(completion, self.extractor.reply(completion))
        return build_prompt(self._template, messages, reply, columns, self.config.max_score)

    async def _grade_all(self, prompts: list[JudgePrompt]) -> dict[JudgePrompt, AnnotatedScore]:
        scores, remaining = {}, iter(prompts)

        async def grade_remaining(client: openai.AsyncOpenAI) -> None:
            for prompt in remaining:
                scores[prompt] = await self._grade(client, prompt)

        try:
            async with self.server.connect() as client, asyncio.TaskGroup() as group:
                for _ in prompts[: self.config.concurrency]:
                    group.create_task(grade_remaining(client))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return scores

    async def _grade(self, client: openai.AsyncOpenAI, prompt: JudgePrompt) -> AnnotatedScore:
        answer = ""
        content = to_parts(prompt.text, self._image_part) if MARKER_START in prompt.text else prompt.text
        try:
            answer, is_cut_off = await self.server.ask(client, content)
            if is_cut_off:  # "Score: 1" may be the start of "Score: 10"
                raise NoVerdict("its answer reached its token limit")
            return AnnotatedScore(prompt.parse(answer), {"answer": answer, "failed": False})
        except NoVerdict as failure:
            # Some services answer 403 to a text that they will not read, so that does not stop the run.
            if failure.status in (401, 404):
                raise self.server.explain(failure) from None
            if failure.reason not in self._warned:
                self._warned.add(failure.reason)
                warn(f"The judge did not grade a completion, because {failure}. This is said only once.")
            extra = {"answer": answer, "failed": True, "error": str(failure)}
            return AnnotatedScore(None, extra, failed=True)


def _image_part(image: Image.Image) -> dict[str, Any]:
    url = to_data_url(encode_image(image), "image/png")
    return {"type": "image_url", "image_url": {"url": url}}


def _run(coroutine: Coroutine[Any, Any, T], stop: ShouldStop) -> T:
    """Run a coroutine on a thread, since this one may have an event loop. Cancel it once `stop()` is true."""
    abandoned = threading.Event()

    async def until_abandoned() -> T:
        task = asyncio.create_task(coroutine)
        while not task.done():
            await asyncio.wait([task], timeout=POLL_SECONDS)
            if abandoned.is_set():
                task.cancel()
        return task.result()

    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(asyncio.run, until_abandoned())
        try:
            while wait([future], POLL_SECONDS).not_done:
                if stop():
                    raise ScoringAborted
            return future.result()
        finally:
            abandoned.set()

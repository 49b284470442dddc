"""The flags that a user passes on to vLLM. They take the place of ours."""

import math
import os
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml

from padless.config import RunConfig
from padless.engines.vllm.checks import STOP_STRINGS
from padless.engines.vllm.lora import max_lora_rank, why_no_lora_server
from padless.errors import UserError, first_line
from padless.launch.compose import ComposedJobs
from padless.model.loading import compute_dtype, load_config
from padless.model.source import adapter_stack, tokenizer_source
from padless.model.validation import validate_model_settings
from padless.parallel.device import wants_gpu
from padless.parallel.loopback import LOOPBACK, is_loopback, loopback_variables
from padless.run.job import max_length
from padless.terminal import printable, warn

SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dpb": "--data-parallel-backend",
    "-dpa": "--data-parallel-address",
    "-asc": "--api-server-count",
    "-n": "--nnodes",
}
SECRETS = {"--api-key": "VLLM_API_KEY", "--hf-token": "HF_TOKEN"}


class UserFlags:
    """Read as vLLM reads them: `_` for `-`, the start of a name for all of it, and `--config` for a file."""

    def __init__(self, words: list[str]) -> None:
        self.words, self._values = words, dict[str, str]()
        for word, following in zip(words, [*words[1:], ""]):
            if word.startswith("-"):
                name, equals, value = word.partition("=")
                name = name.partition(".")[0].replace("_", "-")
                self._values[SHORT.get(name, name)] = value if equals else following
        for flag, variable in SECRETS.items():
            if flag in self:
                raise UserError(f"{flag} would show in the list of processes. Set {variable}.")
        if "--config" in words:
            self._values = _in_file(Path(self._values["--config"])) | self._values

    def __contains__(self, flag: str) -> bool:
        return self.get(flag) is not None or self.turns_off(flag)

    def get(self, flag: str) -> str | None:
        starts = (value for name, value in self._values.items() if _abbreviates(name, flag))
        return self._values.get(flag, next(starts, None))

    def turns_off(self, flag: str) -> bool:
        return f"--no-{flag[2:]}" in self._values

    def number(self, flag: str) -> int | None:
        if (value := self.get(flag)) is None:
            return None
        if not value.isdecimal() or not int(value):
            raise UserError(f"{flag} takes a number above 0, not {value!r}.")
        return int(value)


def _abbreviates(name: str, flag: str) -> bool:
    return len(name) > 2 and flag.startswith(name) and name not in ("--model", "--tokenizer")


def _in_file(path: Path) -> dict[str, str]:
    try:
        settings = dict(yaml.safe_load(path.read_bytes()) or {})
    except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read vLLM's --config {path}: {first_line(error)}") from error
    return {
        f"--{'no-' * (value is False)}{str(key).replace('_', '-')}": str(value)
        for key, value in settings.items()
    }


# MERGED: Which GPUs a server has, and how it spreads over them.

# What tensor parallelism cuts into equal parts, by its name in a model's config.
CUT = (
    *("num_attention_heads", "intermediate_size", "moe_intermediate_size"),
    *("linear_num_key_heads", "linear_num_value_heads", "mamba_n_heads", "mamba_num_heads"),
)
OTHER_SIZES = ("--pipeline-parallel-size", "--prefill-context-parallel-size")


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    count = torch.cuda.device_count() if wants_gpu() else 0
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in listed.split(",")][:count] if listed else list(map(str, range(count)))


@dataclass(frozen=True)
class Parallelism:
    tensor: int
    data: int

    @classmethod
    def of(cls, gpus: int, model_config: Any, user: UserFlags) -> "Parallelism":
        """Tensor parallelism first. It has one prefix cache, fits the largest model and opens no port."""
        tensor, data = user.number("--tensor-parallel-size"), user.number("--data-parallel-size")
        taken = (tensor or 1) * (data or 1) * math.prod(user.number(flag) or 1 for flag in OTHER_SIZES)
        if not gpus or spans_machines(user):
            return cls(tensor or 1, data or 1)
        if gpus % taken and not (tensor and data and taken < gpus):
            raise UserError(
                f"The server's parallel sizes make {taken}, which does not divide its {gpus} GPUs."
            )
        left = gpus // taken
        if not tensor:
            sizes = (2**power for power in range(left.bit_length()))  # vLLM pads the vocabulary to 64s
            tensor = max(size for size in sizes if left % size == 0 and _can_cut(model_config, size))
            left //= tensor
        if data and left > 1:
            warn(f"With these parallel sizes, vLLM uses only {gpus // left} of its {gpus} GPUs.")
        return cls(tensor, data or left)


def split_among_servers(gpus: list[str], model_config: Any, user: UserFlags) -> list[list[str]]:
    """Replicas are servers of their own: vLLM's would scatter a group over caches, and open a port to all."""
    if "--data-parallel-size" in user:
        return [gpus]
    count = Parallelism.of(len(gpus), model_config, user).data
    size = len(gpus) // count
    return [gpus[number * size :][:size] for number in range(count)]


def spans_machines(user: UserFlags) -> bool:
    backends = user.get("--distributed-executor-backend"), user.get("--data-parallel-backend")
    return (user.number("--nnodes") or 1) > 1 or "--data-parallel-address" in user or "ray" in backends


def _can_cut(model_config: Any, parts: int) -> bool:
    text = model_config.get_text_config()
    sizes = (getattr(text, name, None) for name in CUT)
    kv_heads = getattr(text, "num_key_value_heads", None) or parts  # too few are repeated
    divide = all(size % parts == 0 for size in sizes if isinstance(size, int))
    return divide and (kv_heads % parts == 0 or parts % kv_heads == 0)


# MERGED: The `vllm serve` command for a run's settings, checked against the source of vLLM 0.36.

Flags = dict[str, Any]  # True is a flag with no value, and what is false is left out

FOR_EVERY_RUN: Flags = {
    "--logprobs-mode": "processed_logprobs",  # after the temperature
    "--generation-config": "vllm",  # without the checkpoint's top-k and top-p
    "--enable-prefix-caching": True,
    "--disable-uvicorn-access-log": True,  # a line for each reply
}
VARIABLES = {
    "VLLM_SERVER_DEV_MODE": "1",  # the routes that pause and take weights
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


@dataclass(frozen=True)
class ServerCommand:
    words: list[str]
    variables: dict[str, str]  # on top of those that it inherits, which are never shown

    def __str__(self) -> str:
        settings = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        return printable(" ".join([*settings, shlex.join(self.words)]))


def find_vllm(given: str | None) -> str:
    if found := shutil.which(os.path.expanduser(given or "vllm")):  # noqa: PTH111 (Path would drop a ./)
        return found
    if given:
        raise UserError(f"--vllm: there is no program {given}.")
    raise UserError(
        "There is no vllm on PATH. Install vLLM, best in an environment of its own, and pass "
        "--vllm <that environment>/bin/vllm."
    )


def build_server_command(
    reading: ComposedJobs, program: str, host: str, port: int, gpus: int, user: UserFlags
) -> ServerCommand:
    """One server for all the jobs of a sweep. Says on stderr what the user should know of it."""
    if not reading.generates:
        raise UserError("This recipe generates nothing, so it needs no server. With eval_only=true it does.")
    cfg, jobs = reading.jobs[0], reading.jobs
    for each in jobs:
        validate_model_settings(each, load_config(each.model))
    _require_one([_model_flags(each, gpus) for each in jobs])
    flags, model_config = _model_flags(cfg, gpus), load_config(cfg.model)
    parallelism = Parallelism.of(gpus, model_config, user)
    flags |= {"--host": host, "--port": port, **FOR_EVERY_RUN}
    flags["--max-model-len"] = max(max_length(each, model_config) for each in jobs)
    flags["--tensor-parallel-size"] = parallelism.tensor > 1 and parallelism.tensor
    if parallelism.data > 1:
        if is_loopback(host) and "--data-parallel-size" not in user:
            raise UserError(
                f"The {gpus} visible GPUs make {parallelism.data} copies of this model, and with several, "
                "vLLM opens a port on every interface. Start a server for each copy, with its own "
                f"CUDA_VISIBLE_DEVICES, as --vllm-gpus does. Or accept that with -- -dp {parallelism.data}."
            )
        # vLLM would start an API server for each replica, and then loads no adapter while it runs.
        flags |= {"--data-parallel-size": parallelism.data, "--api-server-count": 1}
        warn("With data parallelism, vLLM opens a port on every interface, which has no authentication.")

    variables = dict(VARIABLES)
    if (stops := max(len(each.rollout.stop) for each in jobs)) > STOP_STRINGS:
        variables["VLLM_MAX_STOP_STRINGS"] = str(stops)
    fp32_on_gpu = bool(gpus) and (user.get("--dtype") or flags["--dtype"]) in ("float32", "float")
    reasons = [
        _why_user_has_no_lora(user)
        or why_no_lora_server(each, model_config, fp32_on_gpu, parallelism.data > 1)
        if each.lora.rank and each.engine.transfer == "auto"
        else ""
        for each in jobs
    ]
    # Whole weights replace the base that an adapter needs.
    _require_one([{"--enable-lora": reason is None} for reason in reasons])
    if reasons[0] is None:
        flags |= {"--enable-lora": True, "--max-lora-rank": max_lora_rank(max(j.lora.rank for j in jobs))}
        variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    elif reasons[0]:
        print(f"The server gets merged weights and no adapter: {reasons[0]}.", file=sys.stderr)

    nccl = any(each.engine.transfer == "nccl" for each in jobs)
    flags["--weight-transfer-config"] = nccl and '{"backend": "nccl"}'
    # With that, vLLM wants every weight in each update, and a run sends no towers.
    flags["--language-model-only"] = nccl and model_config.get_text_config() is not model_config
    if not is_loopback(host):
        warn(f"vLLM's weight routes have no authentication: anyone who reaches {host}:{port} can use them.")
    if not spans_machines(user):
        variables |= {"VLLM_HOST_IP": LOOPBACK, **loopback_variables()}
        if nccl and not is_loopback(host):  # the trainer joins the server's NCCL from another machine
            del variables["NCCL_SOCKET_IFNAME"]

    words = [program, "serve", flags.pop("model")]
    for flag, value in flags.items():
        if value and flag not in user:
            words += [flag] if value is True else [flag, str(value)]
    return ServerCommand([*words, *user.words], variables)


def _model_flags(cfg: RunConfig, gpus: int) -> Flags:
    base, tokenizer = adapter_stack(cfg.model)[0], tokenizer_source(cfg.model)
    dtype = compute_dtype(cfg.train.precision, torch.device("cuda" if gpus else "cpu"))
    flags: Flags = {
        "model": base.name_or_path,
        "--revision": base.revision,
        "--trust-remote-code": base.trust_remote_code,
        "--dtype": str(dtype).removeprefix("torch."),
    }
    if tokenizer != base:  # an adapter's own. vLLM would look for it at the base's revision
        revision = tokenizer.revision or (base.revision and "main")
        flags |= {"--tokenizer": tokenizer.name_or_path, "--tokenizer-revision": revision}
    return flags


def _why_user_has_no_lora(user: UserFlags) -> str | None:
    if user.turns_off("--enable-lora"):
        return "--no-enable-lora was given"
    if (user.number("--api-server-count") or 1) > 1:
        return "several API servers load no adapter while they run"
    return "vLLM has no LoRA with --enable-eplb" if user.get("--enable-eplb") is not None else None


def _require_one(needs: list[Flags]) -> None:
    for other in needs[1:]:
        if differing := [key for key in needs[0] | other if needs[0].get(key) != other.get(key)]:
            fix = ", or set engine.transfer=folder" * (differing[0] == "--enable-lora")
            raise UserError(
                f"The jobs of a sweep share one server, and these differ in its {differing[0]}. "
                f"Start a sweep for each{fix}."
            )

"""Builds the `vllm serve` command for a run's settings. Its flags are those of vLLM 0.36."""

import json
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
from padless.engines.vllm.checks import DEFAULT_MAX_STOP_STRINGS
from padless.engines.vllm.lora import max_lora_rank, why_no_lora_server
from padless.engines.vllm.nccl_version import LIBRARY_VARIABLE, find_nccl
from padless.errors import UserError, first_line
from padless.model.limits import has_vision
from padless.model.loading import build_meta_model, compute_dtype, load_config
from padless.model.memory_estimate import attention_width
from padless.model.source import adapter_stack, tokenizer_source
from padless.model.validation import validate_model_settings
from padless.parallel.device import smallest_gpu_memory
from padless.parallel.loopback import LOOPBACK, is_loopback, loopback_variables
from padless.terminal import printable, warn

SHORT_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dpb": "--data-parallel-backend",
    "-dpa": "--data-parallel-address",
    "-asc": "--api-server-count",
    "-n": "--nnodes",
}
SECRET_FLAGS = {"--api-key": "VLLM_API_KEY", "--hf-token": "HF_TOKEN"}

# The attributes of a model's config that tensor parallelism must divide evenly.
SHARDED_SIZES = (
    *("num_attention_heads", "intermediate_size", "moe_intermediate_size"),
    *("linear_num_key_heads", "linear_num_value_heads", "mamba_n_heads", "mamba_num_heads"),
)
OTHER_PARALLEL_FLAGS = ("--pipeline-parallel-size", "--prefill-context-parallel-size")
DEFAULT_UTILIZATION = 0.9  # about the share of a GPU's memory that vLLM takes
MODEL_SHARE = 0.6  # of that memory, for the weights and one longest sequence. The rest caches more sequences
FP32_NAMES = ("float32", "float")

Flags = dict[str, Any]  # True is a flag without a value, and a false value omits the flag

FIXED_FLAGS: Flags = {
    "--logprobs-mode": "processed_logprobs",  # after the temperature
    "--generation-config": "vllm",  # without the checkpoint's top-k and top-p
    "--enable-prefix-caching": True,
    "--disable-uvicorn-access-log": True,  # it would log every completion
}
FIXED_ENV = {
    "VLLM_SERVER_DEV_MODE": "1",  # the routes that pause and take weights
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


class UserFlags:
    """The flags that the user passes through to vLLM, which override those that padless would set.

    The flags are parsed as vLLM parses them: `_` may stand for `-`, a name may be abbreviated, and `--config`
    names a YAML file of more flags.
    """

    def __init__(self, args: list[str]) -> None:
        self.args, self._values = args, dict[str, str]()
        for arg, following in zip(args, [*args[1:], ""]):
            if arg.startswith("-"):
                name, equals, value = arg.partition("=")
                name = name.partition(".")[0].replace("_", "-")
                self._values[SHORT_FLAGS.get(name, name)] = value if equals else following
        for flag, variable in SECRET_FLAGS.items():
            if flag in self:
                raise UserError(
                    f"{flag} would expose its secret in the process list. Set {variable} in the environment "
                    "instead."
                )
        if "--config" in args:
            self._values = _read_config_flags(Path(self._values["--config"])) | self._values

    def __contains__(self, flag: str) -> bool:
        return self.get(flag) is not None or self.turns_off(flag)

    def get(self, flag: str) -> str | None:
        starts = (value for name, value in self._values.items() if _abbreviates(name, flag))
        return self._values.get(flag, next(starts, None))

    def turns_off(self, flag: str) -> bool:
        return f"--no-{flag[2:]}" in self._values

    def number(self, flag: str) -> int | None:
        """Return a flag's value as a positive integer, or None if the flag is absent."""
        if (value := self.get(flag)) is None:
            return None
        if not value.isdecimal() or not int(value):
            raise UserError(f"{flag} takes a number above 0, not {value!r}.")
        return int(value)


def _abbreviates(name: str, flag: str) -> bool:
    """Return whether `name` abbreviates `flag`. `--model` and `--tokenizer` are full flags, so never do."""
    return len(name) > 2 and flag.startswith(name) and name not in ("--model", "--tokenizer")


def _read_config_flags(path: Path) -> dict[str, str]:
    try:
        settings = dict(yaml.safe_load(path.read_bytes()) or {})
    except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read vLLM's --config {path}: {first_line(error)}") from error
    flags = {}
    for key, value in settings.items():
        prefix = "--no-" if value is False else "--"
        flags[prefix + str(key).replace("_", "-")] = str(value)
    return flags


def gpus_per_replica(cfg: RunConfig, max_model_len: int, user_flags: UserFlags) -> float:
    """Return how many GPUs, as a fraction, one replica of the model needs for its weights and KV cache."""
    config = load_config(cfg.model)
    text = config.get_text_config()
    kv_values = 2 * text.num_hidden_layers * attention_width(text, "num_key_value_heads") * max_model_len
    values = build_meta_model(cfg.model, config).num_parameters() + kv_values
    dtype = user_flags.get("--dtype") or _model_flags(cfg, gpus=1)["--dtype"]
    try:
        usable = smallest_gpu_memory() * float(
            user_flags.get("--gpu-memory-utilization") or DEFAULT_UTILIZATION
        )
        return values * (4 if dtype in FP32_NAMES else 2) / (MODEL_SHARE * usable)
    except (ValueError, ZeroDivisionError):
        raise UserError("--gpu-memory-utilization takes a number above 0, such as 0.8.") from None


def choose_parallel_sizes(
    gpus: int, model_config: Any, user_flags: UserFlags, needed: float = math.inf
) -> tuple[int, int]:
    """Return the tensor-parallel size and the number of replicas: the user's, or else ones that use all GPUs.

    Each replica gets the fewest GPUs that are at least `needed`, or else the most that can shard the model.
    Replicas generate without communicating, while tensor parallelism needs two all-reduces in each layer.
    """
    tensor, data = user_flags.number("--tensor-parallel-size"), user_flags.number("--data-parallel-size")
    other = math.prod(user_flags.number(flag) or 1 for flag in OTHER_PARALLEL_FLAGS)
    if not gpus or spans_machines(user_flags):
        return tensor or 1, data or 1
    taken = (tensor or 1) * (data or 1) * other
    if gpus % taken and not (tensor and data and taken < gpus):
        raise UserError(
            f"The server's parallel sizes (tensor, pipeline, data) multiply to {taken}, which does not "
            f"divide its {gpus} GPUs."
        )
    left = gpus // taken
    if not tensor:
        powers = (2**power for power in range(left.bit_length()))  # these divide vLLM's padded vocabulary
        sizes = [size for size in powers if left % size == 0 and _can_shard(model_config, size)]
        tensor = next((size for size in sizes if size * other >= needed), sizes[-1])
        left //= tensor
    if data and left > 1:
        warn(f"With these parallel sizes, vLLM uses only {gpus // left} of its {gpus} GPUs.")
    return tensor, data or left


def count_servers(jobs: list[RunConfig], max_model_len: int, gpus: int, user_flags: UserFlags) -> int:
    """Return how many servers to start on `gpus` GPUs: one for each replica of the model that they can hold.

    vLLM's own data parallelism would spread one prompt's samples over several prefix caches, and opens a port
    on every network interface. It is used only if the user asks for it.
    """
    if gpus < 2 or "--data-parallel-size" in user_flags:
        return 1
    needed = gpus_per_replica(jobs[0], max_model_len, user_flags)
    return choose_parallel_sizes(gpus, load_config(jobs[0].model), user_flags, needed)[1]


def spans_machines(user_flags: UserFlags) -> bool:
    """Return whether the user's flags spread the server over several machines."""
    backends = user_flags.get("--distributed-executor-backend"), user_flags.get("--data-parallel-backend")
    num_nodes = user_flags.number("--nnodes") or 1
    return num_nodes > 1 or "--data-parallel-address" in user_flags or "ray" in backends


def _can_shard(model_config: Any, parts: int) -> bool:
    """Return whether tensor parallelism can split the model into `parts` equal shards."""
    text = model_config.get_text_config()
    sizes = (getattr(text, name, None) for name in SHARDED_SIZES)
    kv_heads = getattr(text, "num_key_value_heads", None) or parts  # vLLM replicates them if too few
    divide = all(size % parts == 0 for size in sizes if isinstance(size, int))
    return divide and (kv_heads % parts == 0 or parts % kv_heads == 0)


@dataclass(frozen=True)
class ServerCommand:
    """The arguments and the environment variables with which to start a vLLM server."""

    args: list[str]
    env: dict[str, str]  # added to the inherited variables, which are never printed

    def __str__(self) -> str:
        settings = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        return printable(" ".join([*settings, shlex.join(self.args)]))


def find_vllm(given: str | None) -> str:
    """Return the path of the `vllm` program: the one given with --vllm, or else the one on PATH."""
    if found := shutil.which(os.path.expanduser(given or "vllm")):  # noqa: PTH111 (Path would drop a ./)
        return found
    if given:
        raise UserError(f"--vllm: there is no program {given}.")
    raise UserError(
        "There is no vllm on PATH. Install vLLM, best in an environment of its own, and pass "
        "--vllm <that environment>/bin/vllm."
    )


def build_server_command(
    jobs: list[RunConfig],
    max_model_len: int,
    program: str,
    host: str,
    port: int,
    gpus: int,
    user_flags: UserFlags,
) -> ServerCommand:
    """Return the command for one vLLM server on `gpus` GPUs that suits every run of a Hydra sweep.

    `jobs` has those runs' configs. Warnings, such as about ports without authentication, go to stderr.
    """
    cfg = jobs[0]
    for job in jobs:
        validate_model_settings(job, load_config(job.model))
    _require_same([_model_flags(job, gpus) for job in jobs])
    if any(job.model.train_vision != cfg.model.train_vision for job in jobs):
        raise UserError(
            "The runs of a sweep share one vLLM server, where a trained vision tower would replace the "
            "frozen one. Start a separate sweep for each value of model.train_vision."
        )
    flags, model_config = _model_flags(cfg, gpus), load_config(cfg.model)
    tensor_parallel, data_parallel = choose_parallel_sizes(gpus, model_config, user_flags)
    flags |= {"--host": host, "--port": port, **FIXED_FLAGS}
    flags["--max-model-len"] = max_model_len
    flags["--tensor-parallel-size"] = tensor_parallel if tensor_parallel > 1 else None
    if data_parallel > 1:
        if is_loopback(host) and "--data-parallel-size" not in user_flags:
            raise UserError(
                f"The {gpus} visible GPUs would run {data_parallel} data-parallel copies of this model, for "
                "which vLLM opens a port on every network interface. List a port for each copy in "
                "engine.url, so that each is a server of its own. Or accept the open port by adding -- "
                f"-dp {data_parallel}."
            )
        # By default vLLM starts an API server for each replica, and then cannot load adapters at run time.
        flags |= {"--data-parallel-size": data_parallel, "--api-server-count": 1}
        warn("With data parallelism, vLLM opens a port on every interface, which has no authentication.")

    env = dict(FIXED_ENV)
    if (stops := max(len(job.rollout.stop) for job in jobs)) > DEFAULT_MAX_STOP_STRINGS:
        env["VLLM_MAX_STOP_STRINGS"] = str(stops)
    fp32_on_gpu = bool(gpus) and (user_flags.get("--dtype") or flags["--dtype"]) in FP32_NAMES
    if _should_enable_lora(jobs, model_config, user_flags, fp32_on_gpu, data_parallel > 1):
        flags |= {"--enable-lora": True, "--max-lora-rank": max_lora_rank(max(job.lora.rank for job in jobs))}
        env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"

    nccl = any(job.engine.transfer == "nccl" for job in jobs)
    flags["--weight-transfer-config"] = nccl and '{"backend": "nccl"}'
    # Over NCCL, vLLM expects every weight in each update, but a run sends no frozen vision or audio encoder.
    is_multimodal = model_config.get_text_config() is not model_config
    flags["--language-model-only"] = nccl and is_multimodal and not cfg.model.train_vision
    if is_multimodal:  # in its default mode, vLLM refuses a folder too if it lacks the frozen encoders
        env["VLLM_RELOAD_MODE"] = "layerwise"
    # Or vLLM normalises pixels by the processor's config file alone, without its defaults or image_kwargs.
    flags["--no-mm-device-do-normalize"] = has_vision(model_config)
    if nccl and not os.environ.get(LIBRARY_VARIABLE) and (library := find_nccl()) and library.suits_vllm:
        env[LIBRARY_VARIABLE] = library.path
    if not is_loopback(host):
        warn(f"vLLM's weight routes have no authentication: anyone who reaches {host}:{port} can use them.")
    if not spans_machines(user_flags):
        env |= {"VLLM_HOST_IP": LOOPBACK, **loopback_variables()}
        if nccl and not is_loopback(host):  # the trainer joins the server's NCCL from another machine
            del env["NCCL_SOCKET_IFNAME"]

    args = [program, "serve", flags.pop("model")]
    for flag, value in flags.items():
        if value and flag not in user_flags:
            args += [flag] if value is True else [flag, str(value)]
    return ServerCommand([*args, *user_flags.args], env)


def _model_flags(cfg: RunConfig, gpus: int) -> Flags:
    """Return the vLLM flags that select a run's base model, tokenizer, image settings and dtype."""
    base, tokenizer = adapter_stack(cfg.model)[0], tokenizer_source(cfg.model)
    dtype = compute_dtype(cfg.train.precision, torch.device("cuda" if gpus else "cpu"))
    flags: Flags = {
        "model": base.name_or_path,
        "--revision": base.revision,
        "--trust-remote-code": base.trust_remote_code,
        "--dtype": str(dtype).removeprefix("torch."),
        "--mm-processor-kwargs": cfg.data.image_kwargs and json.dumps(cfg.data.image_kwargs, sort_keys=True),
    }
    if tokenizer != base:  # an adapter's own. vLLM would look for it at the base's revision
        revision = tokenizer.revision or (base.revision and "main")
        flags |= {"--tokenizer": tokenizer.name_or_path, "--tokenizer-revision": revision}
    return flags


def _should_enable_lora(
    jobs: list[RunConfig], model_config: Any, user_flags: UserFlags, fp32_on_gpu: bool, data_parallel: bool
) -> bool:
    """Return whether the server gets --enable-lora. If a LoRA run cannot have it, say why on stderr."""
    enabled, reasons = [], []
    for job in jobs:
        wants_adapter, reason = bool(job.lora.rank) and job.engine.transfer == "auto", None
        if wants_adapter:
            reason = _why_flags_forbid_lora(user_flags)
            reason = reason or why_no_lora_server(job, model_config, fp32_on_gpu, data_parallel)
        enabled.append(wants_adapter and not reason)
        reasons.append(reason)
    # In a sweep, one run's full weights would overwrite the base model that another run's adapter needs.
    _require_same([{"--enable-lora": value} for value in enabled])
    if reasons[0]:
        print(f"The server gets merged weights and no adapter: {reasons[0]}.", file=sys.stderr)
    return enabled[0]


def _why_flags_forbid_lora(user_flags: UserFlags) -> str | None:
    if user_flags.turns_off("--enable-lora"):
        return "--no-enable-lora was given"
    if (user_flags.number("--api-server-count") or 1) > 1:
        return "several API servers cannot load an adapter while they run"
    if user_flags.get("--enable-eplb") is not None:
        return "vLLM has no LoRA with --enable-eplb"
    return None


def _require_same(flags_by_job: list[Flags]) -> None:
    """Raise if the runs of a Hydra sweep need different vLLM flags, since they share one server."""
    first = flags_by_job[0]
    for other in flags_by_job[1:]:
        if differing := [key for key in first | other if first.get(key) != other.get(key)]:
            alternative = ", or set engine.transfer=folder" if differing[0] == "--enable-lora" else ""
            raise UserError(
                "The runs of a sweep share one vLLM server, but need different values of its "
                f"{differing[0]}. Start a separate sweep for each value{alternative}."
            )

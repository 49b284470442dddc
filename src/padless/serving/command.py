"""The `vllm serve` command for a run's settings, checked against the source of vLLM 0.36."""

import os
import shlex
import shutil
import sys
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import torch

from padless.config import RunConfig
from padless.errors import UserError
from padless.launch.reading import Reading
from padless.launch.torchrun import LOOPBACK, is_loopback, loopback_variables
from padless.model.loading import compute_dtype, load_config
from padless.model.requirements import check_model_changes
from padless.model.source import stack, tokenizer_source
from padless.rollout.vllm.checks import STOP_STRINGS
from padless.run.job import max_length
from padless.serving.flags import UserFlags
from padless.serving.gpus import Parallelism, spans_machines
from padless.serving.lora import max_lora_rank, why_no_adapter
from padless.terminal import printable, warn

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
class Command:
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


def server_command(
    reading: Reading, program: str, host: str, port: int, gpus: int, user: UserFlags
) -> Command:
    """One server for all the jobs of a sweep. Says on stderr what the user should know of it."""
    if not reading.generates:
        raise UserError("This recipe generates nothing, so it needs no server. With eval_only=true it does.")
    cfg, jobs = reading.jobs[0], reading.jobs
    for each in jobs:
        check_model_changes(each, load_config(each.model))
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
        _why_user_has_no_lora(user) or why_no_adapter(each, model_config, fp32_on_gpu, parallelism.data > 1)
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
    return Command([*words, *user.words], variables)


def addresses(reading: Reading) -> set[tuple[str, int | None]]:
    """Each host and port in engine.url. An https one has a proxy before the server, whose port it hides."""
    if not all(cfg.engine.name == "vllm" for cfg in reading.jobs):
        raise UserError("A server is of use to engine=vllm only. Leave engine= out, or set that.")
    urls = (urlsplit(url) for cfg in reading.jobs for url in cfg.engine.urls)
    return {(str(url.hostname), url.port if url.scheme == "http" else None) for url in urls}


def _model_flags(cfg: RunConfig, gpus: int) -> Flags:
    base, tokenizer = stack(cfg.model)[0], tokenizer_source(cfg.model)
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

"""The command that `padless serve` makes of a run's settings."""

import json
import os
import shlex
import shutil
import sys
from dataclasses import replace

import pytest
from omegaconf import OmegaConf
from transformers import AutoConfig

from padless.cli import main
from padless.config import LoraConfig
from padless.engines.vllm import server_command
from padless.engines.vllm.nccl_version import NcclLibrary
from padless.engines.vllm.server_command import UserFlags, choose_parallel_sizes, count_servers
from padless.errors import UserError
from padless.launch.arguments import CommandLine
from padless.launch.compose import _inherit_overrides, compose_for_vllm, register_run_folder
from padless.launch.vllm import _serve_addresses, _server_commands, split_gpus
from padless.parallel.device import visible_gpus
from padless.paths import recipe_file
from tests.recipes.lab import ROOT


@pytest.fixture(scope="module")
def reading(model_folder):
    given = [f"model.name_or_path={model_folder}", "train.precision=bf16", "lora=default", "lora.rank=20"]
    return compose_for_vllm(recipe_file("grpo"), given)


def changed(reading, **sections):
    cfg = reading.jobs[0]
    new = {name: replace(getattr(cfg, name), **values) for name, values in sections.items()}
    return replace(reading, jobs=[replace(cfg, **new)])


def made(reading, flags="", gpus=1, host="127.0.0.1"):
    names = list(map(str, range(gpus)))
    return str(*_server_commands(reading, "vllm", [(host, 8000)], names, UserFlags(flags.split())))


def with_config(model_folder, folder, **changes):
    folder.mkdir(exist_ok=True)
    config = json.loads((model_folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return {"name_or_path": str(folder)}


@pytest.fixture
def padless(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("padless.launch.process.prepare_process", lambda: None)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["padless", *shlex.split(line)])
        main()

    return run


def test_padless_serve_execs_vllm_with_the_settings_of_a_users_own_recipe(
    padless, model_folder, tmp_path, monkeypatch, capsys
):
    source = (ROOT / "recipes/grpo.py").read_text()
    (tmp_path / "mine.py").write_text(source.replace("(RunConfig):\n", "(RunConfig):\n    extra: int = 0\n"))
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/mine.yaml").write_text(
        "# @package _global_\nextra: 300\ndata: {max_length: '${extra}'}\ntrain: {precision: fp32}"
    )
    calls = []
    monkeypatch.setattr(os, "execve", lambda *call: calls.append(call))
    monkeypatch.setenv("VLLM_API_KEY", "hush")
    padless(
        f"serve --vllm {sys.executable} mine.py --config-dir conf experiment=mine "
        f"model.name_or_path={model_folder} engine.url=http://localhost:8131/v1 -- --seed 3"
    )
    ((program, words, environment),) = calls
    assert shlex.join(words) == (
        f"{program} serve {model_folder} --dtype float32 --host 127.0.0.1 --port 8131 "
        "--logprobs-mode processed_logprobs --generation-config vllm --enable-prefix-caching "
        "--disable-uvicorn-access-log --max-model-len 300 --seed 3"
    )
    wanted = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    assert (wanted | {"VLLM_API_KEY": "hush"}).items() <= environment.items()
    printed = capsys.readouterr()
    assert shlex.join(words) in printed.out and "hush" not in printed.out and not printed.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["conf", "mine.py"]


def test_a_sweeps_server_gets_the_largest_limits_that_any_of_its_runs_needs(padless, model_folder, capsys):
    sweep = "lora=default lora.rank=4,20 data.max_length=9999"
    padless(f"serve --print grpo -m model.name_or_path={model_folder} {sweep}")
    assert "--max-model-len 4096 --enable-lora --max-lora-rank 32" in capsys.readouterr().out


def test_a_sweep_whose_runs_need_different_server_flags_is_refused(reading, model_folder, tmp_path):
    others = {
        "model": changed(reading, model=with_config(model_folder, tmp_path)),
        "--dtype": changed(reading, train={"precision": "fp32"}),
        "--enable-lora": changed(reading, lora=vars(LoraConfig())),
    }
    for what, other in others.items():
        with pytest.raises(UserError, match=f"different values of its {what}"):
            made(replace(reading, jobs=reading.jobs + other.jobs))


def test_enable_lora_is_passed_only_if_vllm_can_load_the_adapter(reading, model_folder, tmp_path):
    assert "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1" in made(reading)
    experts = changed(reading, model=with_config(model_folder, tmp_path / "moe", num_experts_per_tok=2))
    adapted_experts, experts = experts, changed(experts, lora={"experts": False})
    in_fp32 = changed(reading, train={"precision": "fp32"})
    assert "--enable-lora" in made(experts, gpus=2) and "--enable-lora" in made(in_fp32, gpus=0)
    gpt2 = with_config(model_folder, tmp_path / "gpt2", architectures=["GPT2LMHeadModel"])
    untied = with_config(model_folder, tmp_path / "untied", tie_word_embeddings=False)
    with pytest.raises(UserError, match="ties its embedding"):
        made(changed(reading, lora={"modules_to_save": ["lm_head"]}))
    for command in (
        made(experts, "-dp 3", gpus=3),
        made(adapted_experts, gpus=2),
        made(in_fp32),
        made(changed(reading, model=gpt2)),
        made(changed(reading, lora={"rank": 513})),
        made(changed(reading, lora={"modules_to_save": ["norm"]})),
        made(changed(reading, lora={"tokens": ["<|end|>"]})),
        made(changed(reading, model=untied, lora={"target_modules": ["q_proj", "lm_head"]})),
        made(changed(reading, engine={"transfer": "folder"})),
        made(reading, "-asc 2"),
        made(reading, "--no-enable-lora"),
    ):
        assert " --enable-lora" not in command and "RUNTIME_LORA" not in command


def test_starting_from_an_adapter_serves_its_base_model_with_the_adapters_tokenizer(
    reading, model_folder, tmp_path
):
    adapter = {"base_model_name_or_path": str(model_folder), "revision": "v2"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
    shutil.copy(model_folder / "tokenizer.json", tmp_path)
    command = made(changed(reading, model={"name_or_path": str(tmp_path), "trust_remote_code": True}))
    assert f"serve {model_folder} --revision v2 --trust-remote-code --dtype bfloat16" in command
    assert f"--tokenizer {tmp_path} --tokenizer-revision main" in command and "--enable-lora" not in command


def test_a_non_loopback_host_warns_and_does_not_restrict_nccl_to_loopback(reading, capsys):
    nccl = changed(reading, engine={"transfer": "nccl"})
    assert "NCCL_SOCKET_IFNAME" in made(nccl) and not capsys.readouterr().err
    command = made(nccl, host="node1")
    assert """--weight-transfer-config '{"backend": "nccl"}'""" in command
    assert "NCCL_SOCKET_IFNAME" not in command and "VLLM_HOST_IP=127.0.0.1" in command
    (line,) = capsys.readouterr().err.splitlines()
    assert "no authentication" in line
    assert "VLLM_HOST_IP" not in made(reading, "--nnodes 2")


def test_a_server_for_nccl_transfer_loads_the_trainers_nccl_if_it_can(reading, monkeypatch):
    nccl, setting = changed(reading, engine={"transfer": "nccl"}), "VLLM_NCCL_SO_PATH=/lib/libnccl.so.2"
    monkeypatch.setattr(server_command, "find_nccl", lambda: NcclLibrary("/lib/libnccl.so.2", (2, 29, 7)))
    assert setting in made(nccl) and setting not in made(reading)
    with monkeypatch.context() as patch:
        patch.setenv("VLLM_NCCL_SO_PATH", "/the/users/own")
        assert setting not in made(nccl)
    monkeypatch.setattr(server_command, "find_nccl", lambda: NcclLibrary("/lib/libnccl.so.2", (2, 28, 9)))
    assert setting not in made(nccl)


def test_the_users_vllm_flags_override_the_generated_ones(reading, tmp_path):
    (config := tmp_path / "vllm.yaml").write_text("max_lora_rank: 64")
    flags = f"--max_model_len=77 --no-enable-prefix-caching --tensor-parallel 1 --config {config}"
    ours, theirs, _ = made(reading, flags, gpus=2, host="node1").partition(flags)
    assert theirs and "--data-parallel-size 2 --api-server-count 1" in ours
    assert not any(flag in ours for flag in ("model-len", "prefix-caching", "tensor-par", "lora-rank"))
    with pytest.raises(UserError, match="Set VLLM_API_KEY") as error:
        UserFlags(["--api_key=hush"])
    assert "hush" not in str(error.value)


@pytest.mark.parametrize(
    ("heads", "gpus", "flags", "sizes"),
    [
        ((32, 4), 8, "", (8, 1)),
        ((28, 4), 8, "", (4, 2)),
        ((32, 8), 6, "", (2, 3)),
        ((9, 3), 2, "", (1, 2)),
        ((32, 8), 8, "-dp 4", (2, 4)),
        ((32, 8), 8, "-tp=2 -pp 2", (2, 2)),
    ],
)
def test_a_server_uses_all_its_gpus(heads, gpus, flags, sizes):
    shape = {"hidden_size": 8 * heads[0], "num_attention_heads": heads[0], "num_key_value_heads": heads[1]}
    config = AutoConfig.for_model("llama", **shape)
    assert choose_parallel_sizes(gpus, config, UserFlags(flags.split())) == sizes


@pytest.mark.parametrize(
    ("shape", "gib", "flags", "servers"),
    [
        ((28, 1024, 3072), 80, "", 8),  # the layers, width and MLP width of Qwen3-0.6B
        ((36, 4096, 12288), 80, "", 8),  # 8B
        ((36, 4096, 12288), 24, "", 4),
        ((36, 4096, 12288), 80, "--gpu-memory-utilization 0.3", 4),
        ((36, 4096, 12288), 80, "-tp 4", 2),
        ((36, 4096, 12288), 80, "-dp 8", 1),
        ((80, 8192, 28672), 80, "", 2),  # 70B
        ((80, 8192, 28672), 24, "", 1),
    ],
)
def test_a_replica_gets_only_the_gpus_that_it_needs(
    reading, model_folder, tmp_path, monkeypatch, shape, gib, flags, servers
):
    monkeypatch.setattr(server_command, "smallest_gpu_memory", lambda: gib * 2**30)
    sizes = dict(zip(("num_hidden_layers", "hidden_size", "intermediate_size"), shape))
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    model = with_config(model_folder, tmp_path, vocab_size=150_000, **sizes, **heads)
    assert count_servers(changed(reading, model=model).jobs, 4096, 8, UserFlags(flags.split())) == servers


def test_vllm_data_parallelism_which_opens_a_public_port_is_used_only_on_request(reading):
    with pytest.raises(UserError, match="-dp 3"):
        made(reading, gpus=6)


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr("padless.launch.vllm.visible_gpus", lambda: list("0123"))
    monkeypatch.setattr(server_command, "smallest_gpu_memory", lambda: 80 * 2**30)
    monkeypatch.setattr("padless.launch.vllm._run_supervised", lambda *_: None)


def test_the_launcher_starts_a_server_for_each_replica(padless, model_folder, tmp_path, four_gpus, capsys):
    line = f"launch --vllm-gpus 2 --vllm sh grpo model.name_or_path={model_folder} train.precision=bf16"
    padless(line)
    commands = [log.read_text() for log in sorted(tmp_path.rglob("*.log"))]
    urls = os.environ.pop("PADLESS_LAUNCHED_URLS").split()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0,1" and len(set(urls)) == 2
    for gpu, url, command in zip("23", urls, commands, strict=True):
        assert command.startswith(f"CUDA_VISIBLE_DEVICES={gpu} ") and "--tensor-parallel-size" not in command
        assert f"--port {url.split(':')[2]} " in command
    padless(f"{line} engine.url={urls[0]}")
    assert "--tensor-parallel-size 2" in (printed := capsys.readouterr()).out and "2 replicas" in printed.err


def test_padless_serve_shares_the_gpus_among_the_ports_of_its_host(
    padless, reading, model_folder, four_gpus, capsys
):
    line = f"serve --print --host a grpo model.name_or_path={model_folder} train.precision=bf16"
    padless(f"{line} engine.url=[http://a:1,http://a:2,http://b:3]")
    printed = capsys.readouterr()
    for gpus, port, command in zip(("0,1", "2,3"), "12", printed.out.splitlines(), strict=True):
        assert command.startswith(f"CUDA_VISIBLE_DEVICES={gpus} ") and f"--host a --port {port} " in command
    assert "list 4 ports" in printed.err
    with pytest.raises(UserError, match="4 GPUs equally"):
        _server_commands(reading, "vllm", [("a", 1), ("a", 2), ("a", 3)], list("0123"), UserFlags([]))
    with pytest.raises(UserError, match="which port to use on a"):
        _serve_addresses(changed(reading, engine={"url": ["http://b:1", "http://c:2"]}), "a", UserFlags([]))


def test_the_server_gets_the_last_visible_gpus(monkeypatch):
    monkeypatch.setattr("padless.parallel.device.wants_gpu", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2,7")
    assert split_gpus(visible_gpus(), 2) == (["5"], ["2", "7"])
    with pytest.raises(UserError, match="leaves none"):
        split_gpus(visible_gpus(), 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve --vllm ./absent grpo", "no program ./absent"),
        ("serve --print grpo train.nothing=1", "train.nothing"),
        ("serve --vllm sh grpo --cfg job", "a recipe's flag"),
        ("serve --print sft", "generates nothing"),
        ("launch --vllm-flags=--a grpo", "need --vllm-gpus"),
        ("launch --vllm-gpus 1 --nnodes 2 grpo", "one machine"),
        (
            "launch --vllm-gpus 1 --vllm sh grpo {model} engine=vllm engine.url=http://node1:8131",
            "only local addresses",
        ),
    ],
)
def test_a_bad_command_line_gets_an_error_that_names_the_cause(padless, line, message, model_folder):
    with pytest.raises(SystemExit, match=message):
        padless(line.format(model=f"model.name_or_path={model_folder}"))


def test_engine_url_does_not_affect_the_run_folder_and_is_not_inherited_on_resume():
    def folder(*overrides):
        register_run_folder(CommandLine.parse("grpo.py", overrides))
        return OmegaConf.create({"folder": "${run_folder:outputs,auto}"}).folder

    assert folder("engine.url=http://a:1") == folder("engine.url=http://b:1") != folder("seed=1")
    assert _inherit_overrides(["engine=vllm", "engine.url=http://a:1"], ["seed=1"]) == [
        "engine=vllm",
        "seed=1",
    ]
    assert _inherit_overrides(["engine=vllm", "engine.max_staleness=1"], ["engine=local"]) == ["engine=local"]


def test_a_vision_models_server_prepares_images_as_the_run_does(reading, tmp_path):
    AutoConfig.for_model("idefics3").save_pretrained(tmp_path)
    model, data = {"name_or_path": str(tmp_path)}, {"image_kwargs": {"do_image_splitting": False}}
    command = made(changed(reading, model=model, data=data))
    assert """--mm-processor-kwargs '{"do_image_splitting": false}'""" in command
    assert "--no-mm-device-do-normalize" in command and "VLLM_RELOAD_MODE=layerwise" in command
    assert "--enable-lora" in command and "-mm-" not in made(reading)
    trained = made(changed(reading, model=model | {"train_vision": True}, engine={"transfer": "nccl"}))
    assert "--language-model-only" not in trained
    assert "--enable-lora" not in made(changed(reading, model=model | {"train_vision": True}))

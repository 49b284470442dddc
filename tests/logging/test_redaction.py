"""Environment variables are redacted from logged samples."""

from dataclasses import asdict, make_dataclass

from padless.config import GenerateConfig, RunConfig
from padless.logging.logger import Redaction


def test_an_environment_variables_value_is_redacted_in_logged_samples(monkeypatch):
    for name, value in {"KEY": 'sk-1"2\\3', "N": "5", "PROJECT": "reasoning"}.items():
        monkeypatch.setenv(name, value)
    cfg = RunConfig()
    stored = asdict(cfg)
    cfg.data.sources = {"a": {"system_prompt": 'Use sk-1"2\\3.', "prompt_template": "{prompt} Say 5 words."}}
    stored["data"]["sources"] = {
        "a": {"system_prompt": "Use ${oc.env:KEY}.", "prompt_template": "{prompt} Say ${oc.env:N} words."}
    }
    cfg.logger.project, stored["logger"]["project"] = "reasoning", "${oc.env:PROJECT}"

    def sample(key, count):
        call = {"arguments": {"auth": f"Bearer {key}"}}
        messages = [
            {"content": f"Use {key}."},
            {"content": f"2 + 3? Say {count} words.", "tool_calls": [call]},
        ]
        return {"messages": messages, "completion": "My reasoning gives 5", "reward": 5}

    assert Redaction(cfg, stored)([sample('sk-1"2\\3', 5)]) == [sample("${oc.env:KEY}", "${oc.env:N}")]


def test_a_recipes_own_key_is_redacted_even_if_padless_generate_has_one_of_its_name(monkeypatch):
    monkeypatch.setenv("KEY", "hunter22")
    own = make_dataclass("Own", [("output", str, "hunter22")], bases=(RunConfig,))()
    for cfg, shown in ((own, "${oc.env:KEY}"), (GenerateConfig(output="hunter22"), "hunter22")):
        assert Redaction(cfg, asdict(cfg) | {"output": "${oc.env:KEY}"})("hunter22") == shown

"""The flags that a user passes on to vLLM. They take the place of ours."""

from pathlib import Path

import yaml

from padless.errors import UserError, first_line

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

"""Pushes a model's folder to a repository on the Hugging Face Hub, as one commit."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from padless.checkpoints.source_files import PUSH_IGNORE, parse_push_ignore
from padless.errors import UserError, first_line

# The files of an earlier model, which a push deletes.
SHADOWING = (
    *("model*.safetensors", "model.*.index*.json", "pytorch_model*.bin", "pytorch_model*.index*.json"),
    *("adapter_config.json", "adapter_model.*", "value_head.safetensors"),
    *("config.json", "generation_config.json", "*processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model*", "tekken.json", "vocab.json"),
    *("vocab.txt", "merges.txt", "added_tokens.json", "special_tokens_map.json", "chat_template.*"),
)
CHAT_TEMPLATES = "additional_chat_templates/"


@dataclass(frozen=True)
class HubRepository:
    """A Hub repository that has been checked for pushing, and the files that it held at that time."""

    name: str
    files: list[str]
    commit: str | None  # the commit that has those files

    @classmethod
    def open(cls, name: str, public: bool, replace: bool) -> "HubRepository":
        """Check that the user may push to `name`, creating it if needed, since that is the only sure test.

        `public` must match the repository's visibility, and a repository with files needs `replace`.
        """
        with _explain_hub_errors(f"Cannot push to {name}"):
            validate_repo_id(name)
            if not get_token():
                raise UserError("--push needs a login to the Hub. Run `hf auth login`, or set HF_TOKEN.")
            api = HfApi()
            user = api.whoami()
            if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
                raise UserError("Your Hub token can only read. Run `hf auth login` with one that can write.")
            name = name if "/" in name else f"{user['name']}/{name}"
            try:
                info = api.model_info(name)
            except RepositoryNotFoundError:
                api.create_repo(name, private=not public)
                info = api.model_info(name)
        if public and info.private:
            raise UserError(f"{name} is private. Leave out --public, or make it public in its settings.")
        if not public and not info.private:
            raise UserError(f"{name} is public. Pass --public to push there all the same.")
        files = sorted(file.rfilename for file in info.siblings or () if file.rfilename != ".gitattributes")
        if files and not replace:
            listing = ", ".join(files[:5]) + (f" and {len(files) - 5} more" if len(files) > 5 else "")
            raise UserError(
                f"{name} already holds {listing}. Name a new repository, or pass --replace, "
                "which overwrites files of the same name and removes the rest of an earlier model."
            )
        return cls(name, files, info.sha)

    def push(self, files: dict[str, Path]) -> tuple[list[str], list[str]]:
        """Upload the files and delete those of an earlier model.

        Return the overwritten and the deleted names.
        """
        stale = [name for name in self.files if name not in files and _shadows(name)]
        with _explain_hub_errors(f"The upload to {self.name} failed"):
            HfApi().create_commit(
                self.name,
                [
                    *(CommitOperationDelete(name) for name in stale),
                    *(CommitOperationAdd(name, path) for name, path in files.items()),
                ],
                commit_message="Upload a model trained with padless",
                parent_commit=self.commit,  # or a push since `open` could be overwritten unseen
            )
        return [name for name in self.files if name in files], stale


def files_to_push(folder: Path) -> dict[str, Path]:
    """Return a folder's files by their paths in the repository, except hidden ones and `.pushignore`'s."""
    ignored = ignored_files(folder)
    paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*"))}
    paths = {name: path for name, path in paths.items() if "/." not in f"/{name}" and name not in ignored}
    if link := next((path for path in paths.values() if path.is_symlink()), None):
        raise UserError(f"{link} is a link, and would publish its target. `cp -rL` copies without links.")
    return {name: path for name, path in paths.items() if path.is_file()}


def ignored_files(folder: Path) -> list[str]:
    """Return the names that the folder's `.pushignore` lists."""
    listing = folder / PUSH_IGNORE
    return parse_push_ignore(listing.read_bytes()) if listing.exists() else []


def _shadows(name: str) -> bool:
    """Return whether `from_pretrained` would read this file instead of the new model's, or with them."""
    return name.startswith(CHAT_TEMPLATES) or ("/" not in name and any(fnmatch(name, p) for p in SHADOWING))


@contextmanager
def _explain_hub_errors(context: str) -> Iterator[None]:
    """Turn any error from the Hub client into a `UserError` that opens with `context`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the client, its HTTP library and Xet each have their own
        reason = getattr(error, "server_message", None) or " ".join(str(error).split())[:300]
        raise UserError(f"{context}: {(reason or first_line(error)).rstrip('.')}.") from error

"""The folders from which vLLM servers load weights: in shared memory where that works, and else on disk."""

import shutil
from pathlib import Path
from urllib.parse import urlsplit

from padless.config import RunConfig
from padless.engines.vllm import shared_memory
from padless.engines.vllm.shared_memory import SharedMemoryFolder
from padless.engines.vllm.weight_export import WeightsNotWritten, export_bytes, write_adapter, write_weights
from padless.engines.vllm.weight_sync import WeightUpdate
from padless.model.fsdp import ParallelModel
from padless.model.heads import Policy
from padless.parallel.loopback import is_this_machine


class WeightFolders:
    """Writes and removes the folders from which servers load weights or adapters. All ranks must create it.

    `root` is for the weights that do not go to shared memory. The latest version is kept, so that a restarted
    server can reload it without interrupting training.
    """

    def __init__(self, root: Path, run: str, weights: ParallelModel[Policy], cfg: RunConfig) -> None:
        self._root, self._run, self._weights, self._cfg = root, run, weights, cfg
        self._ranks = weights.ranks
        self._folders: dict[int, Path] = {}
        self._shared: SharedMemoryFolder | None = None  # only on the main rank
        self._must_share = root.parent == shared_memory.SHARED_MEMORY  # the user's engine.folder
        self.base: Path | None = None  # the full weights that the adapters apply to, if they were written
        self.why_not_shared = self._ranks.gather(self._why_never_shared())[0]  # "" while it is in use
        self.remove_all()  # a killed run may have left some
        if self._ranks.is_main:
            shared_memory.remove_abandoned_folders()

    @property
    def can_leave_shared_memory(self) -> bool:
        return not (self.why_not_shared or self._must_share)

    def __str__(self) -> str:
        """Where the next weights go and why, in words for the run's summary."""
        if self._cfg.engine.folder:
            return f"{self._root.parent}, as engine.folder says"
        if self.why_not_shared:
            return f"the run's folder, because {self.why_not_shared}"
        return "shared memory, because vLLM is on this machine"

    def write(self, number: int, logprobs: list[float], as_adapter: bool) -> WeightUpdate:
        """Write the current weights, or only the adapter, as version `number`. All ranks must call it.

        No path is used twice, because vLLM's prefix cache identifies an adapter by its path.
        """
        if self.can_leave_shared_memory:  # checked each time, as the free memory changes during a run
            copies = max(1, self._cfg.engine.max_staleness + 2 - len(self._folders))
            size = copies * export_bytes(self._weights, self._cfg.model, as_adapter)
            self.why_not_shared = self._ranks.gather(shared_memory.why_no_room(size))[0]
        try:
            folder = self._folders[number] = self._parent() / f"{self._run}_{number}"
            if as_adapter:
                write_adapter(self._weights, self._cfg.model, self._cfg.lora, folder)
                return WeightUpdate(number, logprobs, self.base, folder)
            write_weights(self._weights, self._cfg.model, folder)
            return WeightUpdate(number, logprobs, folder)
        except WeightsNotWritten as error:
            if not self.can_leave_shared_memory:
                raise
            self.why_not_shared = f"writing to {shared_memory.SHARED_MEMORY} failed ({error.reason})"
        return self.write(number, logprobs, as_adapter)

    def remove_before(self, number: int) -> None:
        for old, folder in list(self._folders.items()):
            if old < number and folder != self.base:
                self._remove(self._folders.pop(old))

    def remove_all(self) -> None:
        self._close_shared()
        self._remove(self._root)

    def _why_never_shared(self) -> str:
        """Return why the run's settings rule out shared memory, or "" if they do not."""
        engine = self._cfg.engine
        if self._must_share:
            return ""
        if engine.folder:
            return "engine.folder is set"
        if engine.transfer != "auto":
            return f"engine.transfer is {engine.transfer}"
        hosts = (str(urlsplit(url).hostname) for url in engine.urls)
        return next((f"{host} is another machine" for host in hosts if not is_this_machine(host)), "")

    def _parent(self) -> Path:
        """Return the folder that holds the next version's folder. All ranks must call it."""
        if self.why_not_shared:
            return self._root
        failure = None
        if self._ranks.is_main and not (self._shared and self._shared.exists()):
            self._close_shared()
            try:
                self._shared = SharedMemoryFolder()
            except OSError as error:
                failure = error.strerror
        path, failure = self._ranks.gather((self._shared and self._shared.path, failure))[0]
        if not path:
            raise WeightsNotWritten(shared_memory.SHARED_MEMORY, str(failure))
        return path

    def _close_shared(self) -> None:
        if self._shared:
            self._shared.close()
            self._shared = None

    def _remove(self, folder: Path) -> None:
        if self._ranks.is_main:
            shutil.rmtree(folder, ignore_errors=True)

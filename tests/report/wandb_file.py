"""Reads an offline W&B run back from its `.wandb` file, and lists the metrics that a workspace shows."""

import json
import struct
from dataclasses import dataclass, field
from pathlib import Path

import wandb_workspaces.reports.v2 as panels
from wandb.proto.wandb_internal_pb2 import Record

# A LevelDB log after a file header: blocks of chunks, each led by a checksum, a length and a kind.
FILE_HEADER = 7
BLOCK = 32768
CHUNK_HEADER = struct.Struct("<IHB")
ENDS_A_RECORD = (1, 4)  # a whole record, or a last piece


@dataclass
class OfflineRun:
    folder: Path
    id: str = ""
    name: str = ""
    group: str = ""
    project: str = ""
    exit_code: int | None = None
    config: dict = field(default_factory=dict)
    history: list[dict] = field(default_factory=list)
    summary: dict = field(default_factory=dict)  # what was set by hand; W&B derives the rest from history

    @property
    def logged(self):
        """Every key that a panel could show."""
        return {key for row in self.history for key in row} | set(self.summary)

    def table(self, key):
        """The rows of the last table logged under this key."""
        path = [row[key]["path"] for row in self.history if key in row][-1]
        table = json.loads((self.folder / "files" / path).read_text())
        return [dict(zip(table["columns"], row)) for row in table["data"]]


def offline_runs(folder):
    """The runs in or under a folder, in order of path: a resumed run has one for each start."""
    return [_read(path) for path in sorted(Path(folder).rglob("offline-run-*/*.wandb"))]


def _read(path):
    run = OfflineRun(path.parent)
    for record in _records(path.read_bytes()):
        if record.HasField("run"):
            run.id, run.name = record.run.run_id, record.run.display_name
            run.group, run.project = record.run.run_group, record.run.project
            run.config |= _values(record.run.config.update)
        elif record.HasField("history"):
            run.history.append(_values(record.history.item))
        elif record.HasField("summary"):
            run.summary |= _values(record.summary.update)
        elif record.HasField("exit"):
            run.exit_code = record.exit.exit_code
    return run


def _records(data):
    at, pieces = FILE_HEADER, b""
    while at + CHUNK_HEADER.size <= len(data):
        if (left := BLOCK - at % BLOCK) < CHUNK_HEADER.size:
            at += left
            continue
        _, length, kind = CHUNK_HEADER.unpack_from(data, at)
        at += CHUNK_HEADER.size + length
        pieces += data[at - length : at]
        if kind in ENDS_A_RECORD:
            yield Record.FromString(pieces)
            pieces = b""


def _values(items):
    values = {}
    for item in items:
        *parents, key = item.nested_key or [item.key]
        parent = values
        for name in parents:
            parent = parent.setdefault(name, {})
        parent[key] = json.loads(item.value_json)
    return values


def panel_metrics(workspace):
    """Return the metrics that each panel reads, by "section/title". W&B does not validate these names."""
    metrics = {}
    for section in workspace.sections:
        for panel in section.panels:
            if isinstance(panel, panels.WeavePanelSummaryTable):
                metrics[f"{section.name}/{panel.table_name}"] = [panel.table_name]
            elif isinstance(panel, panels.LinePlot | panels.BarPlot):
                keys = panel.y if isinstance(panel, panels.LinePlot) else panel.metrics
                metrics[f"{section.name}/{panel.title}"] = [str(key) for key in keys]
    return metrics

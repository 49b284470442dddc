"""Reads the index of a checkpoint's tensors, which torch pickles, without running any code of the file's."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader, filesystem, metadata
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex

# All that an index of tensors names. Items of bytes are left out: torch unpickles those without limits.
_ALLOWED: dict[tuple[str, str], Any] = {
    (each.__module__, each.__name__): each
    for each in (
        Metadata,
        MetadataIndex,
        metadata.ChunkStorageMetadata,
        metadata.StorageMeta,
        metadata.TensorProperties,
        metadata.TensorStorageMetadata,
        metadata._MEM_FORMAT_ENCODING,
        filesystem._StorageInfo,
        torch.serialization._get_layout,
        torch.Size,
    )
}
_ALLOWED |= {("torch", name): each for name, each in vars(torch).items() if isinstance(each, torch.dtype)}
# The folder that it was saved to, which nothing reads. Python 3.13 moved the class.
_ALLOWED |= {(module, "PosixPath"): lambda *parts: None for module in ("pathlib", "pathlib._local")}
# Early releases of Python 3.11 pickle an enum's member by its name.
_ALLOWED["builtins", "getattr"] = lambda _, name: metadata._MEM_FORMAT_ENCODING[name]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is no part of an index")
        return _ALLOWED[module, name]


def read_index(folder: Path) -> Metadata:
    """Raises whatever a broken pickle does, or `ValueError` if it does not account for every tensor."""
    with (folder / ".metadata").open("rb") as file:
        stored = _Unpickler(file).load()
    index = Metadata(stored.state_dict_metadata, storage_data={})
    for name, tensor in stored.state_dict_metadata.items():
        if sum(chunk.sizes.numel() for chunk in tensor.chunks) != tensor.size.numel():
            raise ValueError(f"it lacks a part of {name}")  # which torch would leave as it found it
        for chunk in tensor.chunks:
            key = MetadataIndex(name, chunk.offsets)
            place = stored.storage_data[key]
            if Path(place.relative_path).name != place.relative_path:
                raise ValueError(f"it points outside its folder, to {place.relative_path}")
            if place.offset < 0 or place.length < chunk.sizes.numel() * tensor.properties.dtype.itemsize:
                raise ValueError(f"it leaves no room for {name}")
            index.storage_data[key] = filesystem._StorageInfo(place.relative_path, place.offset, place.length)
    return index


class Reader(FileSystemReader):
    """Its base loads the tensors themselves with `weights_only=True`."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return read_index(Path(self.path))

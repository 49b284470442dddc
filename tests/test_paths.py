"""A folder that is written atomically appears complete, or stays as it was."""

import pytest

from padless.paths import write_folders_atomically


def contents(root):
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}


@pytest.fixture
def folders(tmp_path):
    """An existing folder with a killed writer's draft beside it, and a folder that does not exist yet."""
    for name in ("model", ".model.partial"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "old").write_text("old")
    return tmp_path / "model", tmp_path / "adapter"


def test_an_atomic_write_replaces_the_folders_only_when_it_finishes(folders, tmp_path):
    with write_folders_atomically(*folders) as drafts:
        for draft in drafts:
            (draft / "new").write_text("new")
        assert contents(folders[0]) == {"old": "old"} and not folders[1].exists()
    assert contents(tmp_path) == {"model/new": "new", "adapter/new": "new"}
    assert set(tmp_path.iterdir()) == set(folders)


def test_a_failed_atomic_write_keeps_the_old_folder_and_removes_the_temporary_one(folders, tmp_path):
    with pytest.raises(OSError, match="full"), write_folders_atomically(*folders) as drafts:
        (drafts[0] / "new").write_text("new")
        raise OSError("full")
    assert contents(tmp_path) == {"model/old": "old"}
    assert list(tmp_path.iterdir()) == [folders[0]]

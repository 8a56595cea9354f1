import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from jaxhp.base.files import remote


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """A folder that stands for `s3://bucket`. The real clients are tested in `tests/run/test_buckets.py`."""
    (folder := tmp_path / "store/bucket").mkdir(parents=True)
    monkeypatch.setattr(remote, "_filesystem", lambda _: DirFileSystem(str(folder.parent), LocalFileSystem()))
    return folder

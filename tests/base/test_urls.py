"""What a server refuses is not waited for, and no secret or escape code reaches a message."""

import errno
import pickle
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from jaxhp.base.files import remote
from jaxhp.base.files.paths import absolute
from jaxhp.base.files.remote import RemotePath
from jaxhp.base.terminal import say, warn


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(remote, "_logins", {})


def from_google(status):
    return lambda key: pytest.importorskip("gcsfs.retry").validate_response(status, b"no", key)


def gated(_):
    error = OSError("403 Client Error")
    error.response = SimpleNamespace(status_code=403)
    raise error


@pytest.mark.parametrize("answer", [from_google(403), from_google(401), gated])
def test_a_refusal_is_no_outage(monkeypatch, answer):
    monkeypatch.setattr(remote, "_filesystem", lambda _: Mock(cat_file=answer))
    monkeypatch.setattr(remote, "_answered", {"gs"})
    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 0)
    with pytest.raises(OSError) as caught:
        RemotePath("gs://bucket/file").read_bytes()
    assert caught.value.errno == errno.EACCES


def test_a_login_leaves_the_url_and_reaches_the_client_also_in_a_worker(monkeypatch):
    assert absolute("hf://datasets/a/b@main/c") == "hf://datasets/a/b@main/c"
    assert absolute("s3://KEY:ab/c%2Bd@bucket/data/") == "s3://bucket/data"
    sent = pickle.dumps(RemotePath("s3://bucket/data"))
    monkeypatch.setattr(remote, "_logins", {})
    monkeypatch.setattr(remote, "_filesystem", client := Mock())
    (pickle.loads(sent) / "file").read_bytes()
    client.assert_called_once_with("s3", key="KEY", secret="ab/c+d")


@pytest.mark.parametrize(
    "words",
    [
        "train --data.train https://user:SECRET@127.0.0.1/a.txt",
        "train --data.train https://SECRET@127.0.0.1/a.txt",
        "train --data.train s3://bucket/a.txt?X-Amz-Signature=SECRET&more=SECRET",
        "train --data.train s3:/KEY:SECRET@bucket/a.txt",
        f"train --steps s3://KEY:{'SECRET' * 20}@bucket",
        "train --out s3://KEY:SECRET/SECRET@bucket/run",
        "train --data.cache s3://KEY:SECRET@bucket/cache?a=SECRET",
        "prepare https://127.0.0.1/a.txt?token=SECRET --out tokens",
        "eval gs://token:SECRET@bucket/run --data a.txt",
    ],
)
def test_no_message_holds_a_secret(words, refusal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    message = refusal(words.split())
    assert "***" in message and "SECRET" not in message


def test_a_name_cannot_steer_the_terminal(capsys):
    warn("a\x1b[2Jb.txt is empty"), say("data \x1b]0;title\x07")
    assert capsys.readouterr() == ("data \\x1b]0;title\\x07\n", "warning: a\\x1b[2Jb.txt is empty\n")

"""MinIO and a Cloud Storage emulator, in a network namespace that has only loopback."""

import contextlib
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.base import namespace

ENVIRON = {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9000",
    "AWS_ACCESS_KEY_ID": "tests",
    "AWS_SECRET_ACCESS_KEY": "only-for-tests",
    "AWS_EC2_METADATA_DISABLED": "true",
    "MINIO_ROOT_USER": "tests",
    "MINIO_ROOT_PASSWORD": "only-for-tests",
    "MINIO_UPDATE": "off",
    "MINIO_BROWSER": "off",
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9023",
    # The emulator wants no credentials, and is asked for them in place of Google's metadata server.
    "FSSPEC_GS": '{"token": "anon"}',
    "GCE_METADATA_HOST": "127.0.0.1:9023",
    "GCE_METADATA_ROOT": "127.0.0.1:9023",
}
# Shortens the waits for a dead trainer and for a dead server.
HASTY = """from jaxhp.base.files import remote; from jaxhp.run.store import lease
lease.BEAT_SECONDS, remote.PATIENCE_SECONDS = {beat}, {patience}
"""
COMMANDS = """import itertools, sys, jaxhp.cli
for is_between, words in itertools.groupby(sys.argv[1:], "&&".__eq__):
    if not is_between and (status := jaxhp.cli.main(list(words))):
        sys.exit(status)
"""


@dataclass
class Server:
    scheme: str
    folder: Path
    network: namespace.Namespace
    process: subprocess.Popen | None = None

    def start(self):
        if self.scheme == "s3":
            words = ["minio", "server", self.folder, "--address", "127.0.0.1:9000", "--quiet"]
        else:
            words = [sys.executable, "-m", "gcp_storage_emulator", "start", "-H", "127.0.0.1", "-M"]
            words += ["--default-bucket", "bucket"]
        self.process = self.network.start(*words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        ready = "9000/minio/health/cluster" if self.scheme == "s3" else "9023/storage/v1/b/bucket"
        ask = f"import urllib.request; urllib.request.urlopen('http://127.0.0.1:{ready}')"
        namespace.wait_until(lambda: self.network.run(sys.executable, "-c", ask, check=False).returncode == 0)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def add_user(self, name, *actions):
        """One of MinIO's, who may do only that. The password is the name with `-password`."""
        namespace.require("mc")
        policy = self.folder.parent / f"{name}.json"
        allowed = {"Effect": "Allow", "Action": [f"s3:{action}" for action in actions], "Resource": ["arn:aws:s3:::*"]}
        policy.write_text(json.dumps({"Version": "2012-10-17", "Statement": [allowed]}))
        host = "http://{MINIO_ROOT_USER}:{MINIO_ROOT_PASSWORD}@127.0.0.1:9000".format(**ENVIRON)
        for words in (
            ["user", "add", "ours", name, f"{name}-password"],
            ["policy", "create", "ours", name, policy],
            ["policy", "attach", "ours", name, "--user", name],
        ):
            self.network.run("mc", "--config-dir", self.folder.parent / "mc", "admin", *words, MC_HOST_ours=host)

    def url(self, key):
        return f"{self.scheme}://bucket/{key}"

    def files(self, code):
        """Runs `code` with `fs`, the server's fsspec filesystem, and returns what it prints."""
        return self.network.run(
            sys.executable, "-c", f"import fsspec; fs = fsspec.filesystem('{self.scheme}')\n{code}"
        ).stdout

    def jaxhp(self, *words, beat=1.0, patience=300, prelude="", **options):
        """Starts a command, or several with `&&` between them. Those share a process, which takes seconds to start."""
        code = HASTY.format(beat=beat, patience=patience) + prelude
        code += COMMANDS
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return self.network.start(sys.executable, "-u", "-c", code, *words, **pipes | options)


@contextlib.contextmanager
def serving(scheme, folder):
    """A server with an empty bucket named `bucket`."""
    if scheme == "s3":
        namespace.require("minio")
        (folder / "bucket").mkdir(parents=True)
    with namespace.loopback_only(**ENVIRON) as network:
        server = Server(scheme, folder, network)
        server.start()
        try:
            yield server
        finally:
            server.stop()


def ended(process, status=0):
    """Waits for a command, and returns what it said."""
    try:
        said, _ = process.communicate(timeout=200)
    finally:
        process.kill()
    assert process.returncode == status, said
    return said

"""Runs in a bucket, with the real clients and servers."""

import contextlib
import itertools
import json
import os
import random
import re
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import jaxhp
from jaxhp.run.store.manifest import read_manifest
from tests import chats, runs
from tests.run import lossy_proxy
from tests.run.buckets import ended, serving

pytestmark = pytest.mark.slow
SAVING = "--checkpoint.every 4 --checkpoint.keep 2 --model.dropout 0.1"


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with serving("s3", tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(scope="module")
def on_disk(tmp_path_factory, text):
    out = tmp_path_factory.mktemp("disk") / "run"
    runs.train(out, text, SAVING)
    return out


def download(server, key, folder):
    server.files(f"fs.get('bucket/{key}', '{folder}', recursive=True)")
    return folder


def steps_in(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def wait_for(process, words):
    return next(line for line in process.stdout if words in line)


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_run_in_a_bucket_is_the_run_on_a_disk_and_either_opens_as_the_other(scheme, minio, on_disk, text, tmp_path):
    with serving("gs", tmp_path) if scheme == "gs" else contextlib.nullcontext(minio) as server:
        server.files(f"fs.put('{text}', 'bucket/data/a.txt'); fs.put('{on_disk}', 'bucket/uploaded', recursive=True)")
        words = runs.arguments(server.url("run"), server.url("data/*.txt"), SAVING)
        resuming = ["train", "--out", server.url("run"), "--tensorboard"]
        evaluating = ["eval", server.url("uploaded"), "--data", text, "--json"]
        said = ended(server.jaxhp(*words, "--stop-after", 7, "&&", *resuming, "&&", *evaluating))
        copy = download(server, "run", tmp_path / "copy")
        of_copy = ended(server.jaxhp("eval", copy, "--data", text, "--json"))  # compiled as the other was
    assert "resumed after step 7" in said
    assert steps_in(copy) == ["12", "8"]
    assert runs.timeless(runs.metrics(copy)) == runs.timeless(runs.metrics(on_disk))
    runs.assert_same_checkpoint(copy / "checkpoints/12", on_disk / "checkpoints/12")  # as Orbax alone reads them
    assert json.loads(said[said.index("{") :])["loss"] == json.loads(of_copy[of_copy.index("{") :])["loss"]
    assert b"val_loss" in next(copy.glob("tensorboard/*")).read_bytes()
    assert len(runs.train(copy, text, "--steps 13")) == 13


def test_damage_is_moved_aside_and_only_what_was_committed_is_a_checkpoint(minio, on_disk, text, tmp_path):
    """8 is whole but kept its mark, 12 is damaged, 16 is unfinished, and of 20 only the folders are left.

    S3's markers of folders stand in for a hierarchical namespace.
    """
    minio.files(f"""fs.put('{on_disk}', 'bucket/damaged', recursive=True)
for path in fs.find('bucket/damaged/checkpoints/12/mu'):  # one file alone may hold nothing that is still read
    if '/d/' in path: fs.pipe(path, fs.cat(path)[:-100])
fs.pipe('bucket/damaged/checkpoints/16/_UNFINISHED', b''); fs.pipe('bucket/damaged/checkpoints/16/params/x', b'')
fs.pipe('bucket/damaged/checkpoints/8/_UNFINISHED', b'')
for name in 'params/', 'manifest/':
    fs.call_s3('put_object', Bucket='bucket', Key='damaged/checkpoints/20/' + name)
assert len(fs.ls('bucket/damaged/checkpoints/20')) == 2""")
    said = ended(minio.jaxhp("train", "--out", minio.url("damaged")))
    assert "checkpoints/12 is damaged" in said and said.count("is damaged") == 1 and "resumed after step 8" in said
    assert "/20" not in minio.files("print(fs.ls('bucket/damaged/checkpoints'))")
    copy = download(minio, "damaged", tmp_path / "copy")
    assert steps_in(copy) == ["12", "12.damaged", "8"]
    runs.assert_same_checkpoint(copy / "checkpoints/12", on_disk / "checkpoints/12")


def test_a_second_trainer_is_refused_and_one_that_was_suspended_in_a_save_gives_way(minio, text, tmp_path):
    words = runs.arguments(minio.url("contested"), text, "--checkpoint.every 4 --steps 8")
    # In its second save, it waits for a line of input, and then suspends itself.
    pausing = """import os, signal; from jaxhp.run.store import bucket_io; write = bucket_io.write_shards
def pause(folder, *more):
    if folder.url.endswith("/8/params"):
        input("paused\\n"), os.kill(os.getpid(), signal.SIGSTOP)
    write(folder, *more)
bucket_io.write_shards = pause
"""
    first = minio.jaxhp(*words, prelude=pausing, stdin=subprocess.PIPE)
    try:
        wait_for(first, "paused")
        assert "another trainer is using s3://bucket/contested" in ended(minio.jaxhp(*words), 2)
        print(file=first.stdin, flush=True)
        assert "resumed after step 4" in ended(minio.jaxhp(*words, "--optimizer.lr", 5e-4))
        before = download(minio, "contested", tmp_path / "before")
    finally:
        first.send_signal(signal.SIGCONT)
    ended(first, 1)
    after = download(minio, "contested", tmp_path / "after")
    runs.assert_same_checkpoint(after / "checkpoints/8", before / "checkpoints/8")
    assert read_manifest(after / "checkpoints/8").settings["optimizer.lr"] == 5e-4


def test_an_outage_loses_no_checkpoint_and_marks_none_as_damaged(minio, text, tmp_path):
    """A short one is waited out. A long one stops the run, and a start during it changes nothing."""
    settings = f"{SAVING} --steps 64 --eval.every 8"
    words = runs.arguments(minio.url("outage"), text, settings)
    run = minio.jaxhp(*words, "--stop-after", 32)
    wait_for(run, "step 8: validation")
    minio.stop()
    time.sleep(8)
    minio.start()
    assert "Stopped and saved at step 32" in ended(run)

    run = minio.jaxhp(*words, patience=0)
    wait_for(run, "step 40: validation")
    minio.stop()
    said = ended(run, 1) + ended(minio.jaxhp(*words), 1)
    minio.start()
    said += ended(minio.jaxhp(*words))
    assert "resumed after step" in said and "damaged" not in said and "Traceback" not in said
    copy, expected = download(minio, "outage", tmp_path / "copy"), runs.train(tmp_path / "calm", text, settings)
    assert steps_in(copy) == ["60", "64"] and runs.timeless(runs.metrics(copy)) == runs.timeless(expected)
    runs.assert_same_checkpoint(copy / "checkpoints/64", tmp_path / "calm/checkpoints/64")


def test_a_write_whose_answer_is_lost_is_made_again(minio, on_disk, text, tmp_path):
    """As happens when the server goes down between storing a file and saying so."""
    proxy = minio.network.start(sys.executable, lossy_proxy.__file__, stdout=subprocess.PIPE, text=True)
    through_proxy = f"import os; os.environ['AWS_ENDPOINT_URL'] = 'http://127.0.0.1:{lossy_proxy.PORT}'\n"
    try:
        wait_for(proxy, "listening")
        ended(minio.jaxhp(*runs.arguments(minio.url("lossy"), text, "--model.dropout 0.1"), prelude=through_proxy))
    finally:
        proxy.kill()
    lost = proxy.communicate()[0]
    assert ".lease/1" in lost and "nu/ocdbt.process_0/manifest.ocdbt" in lost and "nu/manifest.ocdbt" in lost
    copy = download(minio, "lossy", tmp_path / "copy")
    runs.assert_same_checkpoint(copy / "checkpoints/12", on_disk / "checkpoints/12")


def test_two_processes_with_no_shared_folder_are_killed_and_end_as_an_undisturbed_run(minio, text, tmp_path):
    """`JAXHP_KILLS=20` makes it the drill that docs/buckets.md reports."""
    kills, rng, ports = int(os.environ.get("JAXHP_KILLS", 2)), random.Random(0), itertools.count(20_000)
    last = 12 * (kills + 2)
    settings = f"{SAVING} --mesh fsdp=2 --steps {last} --eval.every 4 --eval.batches 1 --optimizer.kind muon"

    def pair(name):
        joining = (
            f"--distributed.coordinator 127.0.0.1:{next(ports)} --distributed.processes 2 --distributed.process-id"
        )
        for home in (homes := [tmp_path / "home0", tmp_path / "home1"]):
            home.mkdir(exist_ok=True)
        words = runs.arguments(minio.url(name), text, f"{settings} {joining}")
        return [minio.jaxhp(*words, n, "--data.cache", home, cwd=home) for n, home in enumerate(homes)]

    reached = []  # by each attempt: the first step that it evaluated, which is 4 after the one that it resumed from
    for _ in range(kills):
        processes = pair("killed")
        lines = [wait_for(processes[0], "validation loss") for _ in range(3)]  # the third waits for the first save
        reached.append(int(re.search(r"step (\d+): validation", lines[0])[1]))
        time.sleep(rng.uniform(0, 0.6))  # most of which is spent saving
        for process in rng.sample(processes, 2):
            process.kill()
        for process in processes:
            ended(process, -signal.SIGKILL)
    print("resumed after the steps", [step - 4 for step in reached])
    assert reached == sorted(set(reached))
    for name in "killed", "calm":
        assert not any("damaged" in said for said in map(ended, pair(name)))
    killed, calm = (download(minio, name, tmp_path / name) for name in ("killed", "calm"))
    assert steps_in(killed) == steps_in(calm)  # so none was moved aside as damaged
    assert runs.timeless(runs.metrics(killed)) == runs.timeless(runs.metrics(calm))
    for tree in "params", "mu", "nu", "momentum":
        found, expected = (runs.saved_arrays(run / f"checkpoints/{last}", tree) for run in (killed, calm))
        np.testing.assert_equal(found, expected)


def test_a_lora_run_in_a_bucket_is_forked_and_exported_from_there(minio, tmp_path):
    base, data = chats.write_model(tmp_path / "base", dtype="bfloat16"), chats.sums(tmp_path / "sums.jsonl")
    words = f"--init {base} --data.train {data} --lora.rank 2 --model.context 32 --batch.size 2 --mesh 1x1x1 --steps 2"
    forking = ["train", "--fork", minio.url("lora"), "--out", minio.url("fork")]
    exporting = ["export", minio.url("fork/checkpoints/2"), "--out", tmp_path / "found"]
    ended(minio.jaxhp("train", *words.split(), "--out", minio.url("lora"), "&&", *forking, "&&", *exporting))
    copy = download(minio, "fork", tmp_path / "copy")
    assert json.loads((copy / "parent.json").read_text())["checkpoint"] == minio.url("lora/checkpoints/2")
    expected = jaxhp.load(copy).export(tmp_path / "expected")
    assert (tmp_path / "found/model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()


def signed_in(user):
    return f"import os; os.environ.update(AWS_ACCESS_KEY_ID='{user}', AWS_SECRET_ACCESS_KEY='{user}-password')\n"


def test_a_role_that_may_not_delete_is_refused_before_step_1_through_either_client(minio, text):
    minio.add_user("keeper", "ListBucket", "GetObject", "PutObject")
    only_tensorstore = "import fsspec; fsspec.config.conf['s3'] = {'key': 'tests', 'secret': 'only-for-tests'}\n"
    for client, prelude in ("fsspec", ""), ("TensorStore", only_tensorstore):
        said = ended(minio.jaxhp(*runs.arguments(minio.url("kept"), text), prelude=signed_in("keeper") + prelude), 2)
        assert f"{client} cannot write, read and delete" in said and "step 1" not in said
    removing = "from jaxhp.base.files.remote import RemotePath as P; P('s3://bucket/kept').remove_files(but=None)\n"
    assert "PermissionError" in ended(minio.jaxhp("--version", prelude=signed_in("keeper") + removing), 1)


def test_a_login_in_a_data_url_is_used_and_is_in_no_file_or_message(minio, text, tmp_path):
    minio.add_user("reader", "ListBucket", "GetObject")
    minio.files(f"fs.put('{text}', 'bucket/private/a.txt'); fs.put('{text}', 'bucket/private/b.txt')")
    url, stranger = "s3://reader:reader-password@bucket/private/*.txt", signed_in("stranger")
    words = runs.arguments(tmp_path / "run", url, f"--data.cache {tmp_path / 'cache'} --stop-after 2")
    said = ended(minio.jaxhp(*words, prelude=stranger))
    said += ended(minio.jaxhp("train", "--out", tmp_path / "run", "--stop-after", 4))  # with the environment's
    said += ended(minio.jaxhp("prepare", url, "--out", tmp_path / "tokens", prelude=stranger))
    assert "resumed after step 2" in said and "password" not in said
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"password" in path.read_bytes()]

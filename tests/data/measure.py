"""The figures in docs/data.md, on Linux: `python -m tests.data.measure TEXT TOKENIZER`, with a text of about 1 MB."""

import json
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jaxhp.data.find.inputs import find_inputs
from jaxhp.data.prepare.encoding import Reading
from jaxhp.data.prepare.preparing import prepare
from jaxhp.data.tokenizers.tokenizer import load_tokenizer
from tests.data.files import bare, corpus


def seconds(work, *arguments, **options):
    began = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - began


def library_alone(tokenizer, documents):
    """Its quickest batch call on text that is already in memory, with the ids taken out."""
    encode = getattr(tokenizer._core, "encode_batch_fast", tokenizer._core.encode_batch)
    for first in range(0, len(documents), 1000):
        [encoding.ids for encoding in encode(documents[first : first + 1000], add_special_tokens=False)]


def peak_megabytes(path, name):
    code = "import sys; from jaxhp.cli import main; main(sys.argv[1:]); print(open('/proc/self/status').read())"
    words = ["prepare", path, "--tokenizer", name, "--out", f"{path}.out"]
    return int(subprocess.check_output([sys.executable, "-c", code, *words]).split(b"VmHWM:")[1].split()[0]) / 1000


def main(text, name, folder):
    tokenizer, whole = load_tokenizer(name), text * 10
    documents = [whole[first : first + 4000] for first in range(0, len(whole), 4000)]
    (folder / "a.txt").write_text(whole)
    (folder / "a.jsonl").write_text("".join(json.dumps({"text": document}) + "\n" for document in documents))
    pq.write_table(pa.table({"text": documents}), folder / "a.parquet", use_dictionary=False)
    times = {"library": [], "a.txt": [], "a.jsonl": [], "a.parquet": []}
    for turn in range(5):
        times["library"].append(seconds(library_alone, tokenizer, documents))
        for file in "a.txt", "a.jsonl", "a.parquet":
            inputs = find_inputs([str(folder / file)], print)
            times[file].append(seconds(prepare, inputs, tokenizer, Reading(), folder / f"{file}{turn}"))
    print("MB/s, best of 5:", {key: round(len(whole.encode()) / 1e6 / min(taken), 1) for key, taken in times.items()})

    for copies in 5, 50:
        (path := folder / f"{copies}.txt").write_text(text * copies)
        print(f"peak memory on {path.stat().st_size / 1e6:.0f} MB: {peak_megabytes(path, name):.0f} MB")
    for copies in 5, 50:  # in one row group, which is the hardest case
        table = pa.table({"text": documents * copies})
        pq.write_table(table, path := folder / f"{copies}.parquet", use_dictionary=False)
        print(f"peak memory on Parquet with {table.nbytes / 1e6:.0f} MB of text: {peak_megabytes(path, name):.0f} MB")

    for tokens in 10**6, 10**10:
        with (path := folder / f"{tokens}.bin").open("wb") as file:
            file.truncate(2 * tokens)
        began = time.process_time()
        corpus(path, tokenizer="bytes")
        print(f"opening {tokens:,} tokens: {time.process_time() - began:.2f} s of CPU")
    for sets in 1, 8:
        mix = corpus(*[folder / "a.txt0"] * sets, weights=list(range(1, sets + 1)), context=1024)
        print(f"32 rows of 1,024 from {sets} data sets: {batch_seconds(mix) * 1000:.2f} ms of CPU")

    for count in 1_000, 10_000:
        paths = [bare(folder / f"source{n}", np.full(2_000, n, np.uint16))[0] for n in range(count)]
        began = time.process_time()
        mix = corpus(*paths, weights=list(range(1, count + 1)), context=1024, tokenizer="none", vocab=count)
        opening, batch = time.process_time() - began, batch_seconds(mix) * 1000
        print(f"a mix of {count:,} token files: {opening:.2f} s of CPU to open, {batch:.2f} ms for 32 rows")


def batch_seconds(mix):
    batches = iter(np.arange(32_000).reshape(-1, 32))
    return np.median(timeit.repeat(lambda: mix.batch(0, next(batches)), timer=time.process_time, number=1, repeat=1000))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]).read_text(), sys.argv[2], Path(scratch))

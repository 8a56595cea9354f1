"""Batched greedy generation against transformers'. Each side is a whole command, and they take turns."""

import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

PROMPTS, TOKENS = 50, 64
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8}  # Llama 3.2's
TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 256}

# Each program takes the model, the prompts, the output, the tokens, the dtype, the platform and the number of calls.
# It prints the seconds of its last call.
_THEIRS = """
import json, sys, time, transformers
name, prompts, out, tokens, dtype, platform, calls = sys.argv[1:]
device, texts = platform.replace("gpu", "cuda"), [json.loads(line)["prompt"] for line in open(prompts)]
tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
tokenizer.pad_token = tokenizer.eos_token
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
for _ in range(int(calls)):
    start = time.perf_counter()
    batch = tokenizer(texts, return_tensors="pt", padding=True, return_token_type_ids=False).to(device)
    ids = model.generate(**batch, max_new_tokens=int(tokens), do_sample=False, pad_token_id=tokenizer.eos_token_id)
    replies = tokenizer.batch_decode(ids[:, batch.input_ids.shape[1] :], skip_special_tokens=True)
    seconds = time.perf_counter() - start
with open(out, "w") as file:
    file.writelines(json.dumps({"completion": reply}) + "\\n" for reply in replies)
print(seconds)"""
_OURS = """
import json, sys, time, jaxhp
name, prompts, out, tokens, dtype, platform, calls = sys.argv[1:]
model, texts = jaxhp.load(name, platform=platform), [json.loads(line)["prompt"] for line in open(prompts)]
for _ in range(int(calls)):
    start = time.perf_counter()
    model.generate(texts, int(tokens), temperature=0, compute=dtype)
print(time.perf_counter() - start)"""
_WRITE_MODEL = """
import json, sys, tokenizers, torch, transformers
folder, shape, platform = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3]
torch.manual_seed(0)
config = transformers.LlamaConfig(**shape, tie_word_embeddings=False, bos_token_id=None, eos_token_id=0)
with torch.device(platform.replace("gpu", "cuda")):
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
vocab = {"</s>": 0} | {f"w{n}": n for n in range(1, config.vocab_size)}
words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "</s>"))
words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(folder)"""


class Timed(NamedTuple):
    seconds: float
    processor_seconds: float
    printed: str
    replies: list[str]


class Job:
    """One file of prompts, for both sides. jaxhp's compiled programs are kept in the `folder`."""

    def __init__(self, folder: Path, model: str, texts: list[str], tokens: int, platform: str) -> None:
        self._prompts, self._out, self._platform = folder / "prompts.jsonl", folder / "out.jsonl", platform
        self._prompts.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
        self._model, self._tokens = model, tokens
        self._environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder / "compiled")}
        self._environment |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1"}  # as the command sets it

    def command(self, dtype: str) -> Timed:
        files = "--prompts", self._prompts, "--out", self._out
        options = f"--tokens {self._tokens} --temperature 0 --compute {dtype} --platform {self._platform}"
        return self._timed("-m", "jaxhp", "sample", self._model, *files, *options.split())

    def program(self, code: str, dtype: str, calls: int = 1) -> Timed:
        return self._timed(
            "-c", code, self._model, self._prompts, self._out, self._tokens, dtype, self._platform, calls
        )

    def _timed(self, *words: object) -> Timed:
        self._out.write_text("")
        start, used = time.perf_counter(), _childrens_seconds()
        printed = subprocess.check_output([sys.executable, *map(str, words)], env=self._environment, text=True)
        seconds, used = time.perf_counter() - start, _childrens_seconds() - used
        replies = [json.loads(line)["completion"] for line in self._out.read_bytes().splitlines()]
        return Timed(seconds, used, printed, replies)


def against_transformers(rounds: int = 3) -> dict[str, float]:
    """SmolLM2-135M on CPU, on 50 prompts of 5 to 150 words, with each side in its best dtype and a warm cache."""
    words, rng = (Path(__file__).parents[1] / "LICENSE").read_text().split(), random.Random(0)
    texts = [" ".join(words[first : first + rng.randint(5, 150)]) for first in range(0, 25 * PROMPTS, 25)]
    dtypes, times = ("float32", "bfloat16"), dict[str, list[Timed]]()
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder), "HuggingFaceTB/SmolLM2-135M", texts, TOKENS, "cpu")
        figures = {f"jaxhp {dtype}, cold: seconds": job.command(dtype).seconds for dtype in dtypes}
        for dtype in rounds * dtypes:
            times.setdefault(f"jaxhp {dtype}", []).append(job.command(dtype))
            times.setdefault(f"transformers {dtype}", []).append(job.program(_THEIRS, dtype))
    for kind, ratio in ("seconds", "speed over transformers'"), ("processor_seconds", "the same by processor time"):
        medians = {name: statistics.median(getattr(one, kind) for one in turns) for name, turns in times.items()}
        ours, theirs = (min(medians[f"{side} {dtype}"] for dtype in dtypes) for side in ("jaxhp", "transformers"))
        figures |= {f"{name}: {kind.replace('_', ' ')}": median for name, median in medians.items()}
        figures[ratio] = theirs / ours
    same = _share_alike(times["jaxhp float32"][0], times["transformers float32"][0], TOKENS)
    return figures | {"share of float32 replies that are the same": same}


def on_random_model(platform: str) -> dict[str, float]:
    """Llama 3.2 1B's shape in bfloat16, on 64 prompts of 16 to 256 tokens. It needs no network.

    On CPU it is a rehearsal, with a tiny model.
    """
    (shape, tokens), rng = (TINY, 8) if platform == "cpu" else (LLAMA_1B, 256), random.Random(0)
    ids = [rng.choices(range(1, shape["vocab_size"]), k=rng.randint(16, 256)) for _ in range(64)]
    texts = [" ".join(f"w{n}" for n in row) for row in ids]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.check_call([sys.executable, "-c", _WRITE_MODEL, f"{folder}/model", json.dumps(shape), platform])
        job = Job(Path(folder), f"{folder}/model", texts, tokens, platform)
        cold, warm = job.command("bfloat16"), job.command("bfloat16")
        ours, theirs = (job.program(code, "bfloat16", calls=2) for code in (_OURS, _THEIRS))
    our_call, their_call = (float(one.printed.split()[-1]) for one in (ours, theirs))
    return {
        "cold command's seconds": cold.seconds,
        "warm command's seconds": warm.seconds,
        "transformers' command's seconds": theirs.seconds - their_call,
        "command's speed over transformers'": (theirs.seconds - their_call) / warm.seconds,
        "tokens/s in a second call": len(texts) * tokens / our_call,
        "second call's speed over transformers'": their_call / our_call,
        # A random model's logits are close together, so in bfloat16 the two soon part.
        "share of first tokens that are the same": _share_alike(warm, theirs, 1),
    }


def _share_alike(ours: Timed, theirs: Timed, words: int) -> float:
    pairs = zip(ours.replies, theirs.replies, strict=True)
    return statistics.mean(one.split()[:words] == other.split()[:words] for one, other in pairs)


def _childrens_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime

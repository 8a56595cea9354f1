"""The data and the reward of docs/post-training-guide.md. `python examples/post_training.py FOLDER` writes the data.

A note says that an animal ran from one place to another, and a question asks for one of the two.
"""

import itertools
import json
import random
import re
import sys
from pathlib import Path
from typing import Any

ANIMALS = ["fox", "hen", "owl", "cat", "dog", "cow", "pig", "goat", "duck", "frog"]
PLACES = ["barn", "field", "pond", "garden", "forest", "kitchen", "river", "cave"]
HELD_OUT = 64  # trips, of 560
TOO_LONG = 12  # tokens. With as many in `grpo.tokens`, a completion that is cut off earns nothing

Messages = list[dict[str, str]]


def correct(completions: list[Messages], completion_ids: list[list[int]], answer: list[str]) -> list[float]:
    """1 for a short reply that names the right place and no other. `answer` is a column of the data."""
    return [
        float(places_in(reply[0]["content"]) == {place} and len(ids) < TOO_LONG)
        for reply, ids, place in zip(completions, completion_ids, answer, strict=True)
    ]


def places_in(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower())) & set(PLACES)


def ask(animal: str, legs: list[str], way: str) -> Messages:
    question = f"The {animal} ran {' '.join(legs)}. Where did it run {way}?"
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]


def records(animal: str, start: str, end: str, draw: random.Random) -> dict[str, dict[str, Any]]:
    """One trip's record for each stage. The note for fine-tuning names only the place that is asked for."""
    way, right, wrong = draw.choice([("from", start, end), ("to", end, start)])
    prompt = ask(animal, draw.sample([f"from the {start}", f"to the {end}"], 2), way)
    chosen, rejected = (f"{way.title()} the {place}." for place in (right, wrong))
    return {
        "chats": {"prompt": ask(animal, [f"{way} the {right}"], way), "completion": chosen},
        "pairs": {"prompt": prompt, "chosen": chosen, "rejected": rejected},
        "prompts": {"prompt": prompt, "answer": right},
    }


def write_data(folder: Path, seed: int = 0) -> None:
    """No trip is both trained on and held out."""
    draw = random.Random(seed)
    trips = [(animal, *places) for animal in ANIMALS for places in itertools.permutations(PLACES, 2)]
    draw.shuffle(trips)
    made = [records(*trip, draw) for trip in trips]
    folder.mkdir(parents=True, exist_ok=True)
    files = {kind: [one[kind] for one in made[HELD_OUT:]] for kind in ("chats", "pairs", "prompts")}
    files |= {f"{kind}-held-out": [one[kind] for one in made[:HELD_OUT]] for kind in ("pairs", "prompts")}
    for name, lines in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    write_data(Path(sys.argv[1]))

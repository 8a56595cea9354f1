"""Where a fork branched off."""

from typing import TypedDict

from jaxhp.run.store.manifest import Manifest


class Parent(TypedDict):
    """A fork's `parent.json`. The counts include those of the parent's own ancestors."""

    checkpoint: str
    steps: int
    tokens: int  # for a user's own model, examples


def parent_at(checkpoint: str, manifest: Manifest) -> Parent:
    """A checkpoint of format 1 records no ancestors, so their steps are taken to be of its own size."""
    per_step = manifest.settings["batch.size"] * manifest.settings.get("model.context", 1)
    earlier = manifest.provenance.get("parent", {}).get("tokens", (manifest.batches - manifest.step) * per_step)
    tokens = earlier + manifest.step * per_step - (manifest.padding or 0)
    return Parent(checkpoint=checkpoint, steps=manifest.batches, tokens=tokens)

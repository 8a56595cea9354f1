"""What an export carries over from the Hugging Face model that it came from, such as a vision tower."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from jaxhp.base.config.families import Family
from jaxhp.base.errors import InputError
from jaxhp.base.files.hub import JsonObject, find_file
from jaxhp.base.terminal import warn
from jaxhp.models.gpt import types_for
from jaxhp.models.hf.config import settings_from, text_part
from jaxhp.models.hf.tensors import fingerprint
from jaxhp.models.hf.weights import WeightFiles
from jaxhp.run.load.provenance import Origin

_PROCESSORS = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json", "tekken.json"
NOT_EXPORTED = "auto_map", "quantization_config"  # the model's own code is not copied, and its weights are decoded


@dataclass(frozen=True)
class Carried:
    weights: WeightFiles
    wrapper: JsonObject | None  # the config of the whole, if the language model is a part
    processors: list[Path]

    def around(self, text: JsonObject) -> JsonObject:
        """The whole model's config, with this one for its language model."""
        if not self.wrapper:
            return text
        outer = {key: value for key, value in self.wrapper.items() if key not in NOT_EXPORTED}
        outer |= {key: text[key] for key in ("dtype", "torch_dtype", "original_dtype") if key in text}
        if text.get("tie_word_embeddings") != text_part(self.wrapper).get("tie_word_embeddings"):
            outer["tie_word_embeddings"] = text["tie_word_embeddings"]
        as_given = {key: self.wrapper["text_config"].get(key) for key in ("architectures", "eos_token_id")}
        inner = {key: value for key, value in text.items() if key not in as_given}
        return outer | {"text_config": inner | {key: value for key, value in as_given.items() if value is not None}}

    def write_processor(self, folder: Path, chat_template: str | None) -> None:
        for path in self.processors:
            shutil.copyfile(path, folder / path.name)
        if self.wrapper and chat_template:  # a processor does not read the tokenizer's
            (folder / "chat_template.jinja").write_bytes(chat_template.encode())


def carried_from(origin: Origin | None, family: Family) -> Carried | None:
    """Warns if it cannot be had, as the trained weights are worth exporting alone."""
    if not origin:
        return None
    files, config = origin["files"], origin["config"]
    try:
        if text_part(config)["model_type"] != family.model_type:
            raise InputError(f"the model is now a {family.model_type}.")
        weights = WeightFiles(files, family, types_for(settings_from(config, files)))
        if "fingerprint" in origin and fingerprint(files) != origin["fingerprint"]:
            raise InputError("its weights have changed since the run began.")
        processors = [path for name in _PROCESSORS if (path := find_file(files, name))]
    except InputError as error:
        warn(f"the export holds only the language model, and nothing else that {files} had: {error}")
        return None
    return Carried(weights, config if is_wrapped(origin) else None, processors)


def is_wrapped(origin: Origin | None) -> bool:
    return bool(origin and text_part(origin["config"]) != origin["config"])

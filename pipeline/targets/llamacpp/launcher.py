"""Runs llama.cpp's converter in a process of its own: SCRIPT SETTINGS ARGUMENT...

SETTINGS is JSON for `adapt`. This file imports nothing of ours, because the converter brings its
own copy of the gguf package.
"""

import json
import runpy
import sys
from pathlib import Path
from typing import Any, NoReturn

_OLD_NAMES = {"full_attention": "attention", "linear_attention": "mamba"}


class LayerType(str):
    """transformers has renamed these, and the converter looks for either name, by family."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other in (str(self), _OLD_NAMES[str(self)])


def forbid_remote_code() -> None:
    """The converter passes trust_remote_code=True for several families."""
    from transformers import dynamic_module_utils as dynamic

    resolve: Any = dynamic.resolve_trust_remote_code

    def distrust(_: object, *arguments: Any, **options: Any) -> Any:
        return resolve(False, *arguments, **options)

    def refuse(*arguments: Any, **options: Any) -> NoReturn:
        raise ValueError("it would run code from the model's repository")

    vars(dynamic).update(resolve_trust_remote_code=distrust, get_cached_module_file=refuse)


def keep_rope_base(model: Any, base: float) -> None:
    """For several families the converter leaves it out, and llama.cpp then takes 10,000."""
    describe, writer = model.set_gguf_parameters, model.gguf_writer

    def described() -> None:
        describe()
        if f"{writer.arch}.rope.freq_base" not in writer.kv_data[0]:
            writer.add_rope_freq_base(base)

    model.set_gguf_parameters = described


def adapt(
    converter: dict[str, Any], pre_tokenizer: str, has_heads: bool, implied: dict[str, Any]
) -> None:
    """Adjust each model class as the converter makes an instance of it.

    `pre_tokenizer` names the tokenizer's splitting rules, in case the converter does not know it.
    `implied` are settings that the model has whatever its config says.
    """
    base = converter["ModelBase"]
    construct = base.__init__

    def constructed(self: Any, *arguments: Any, **options: Any) -> None:
        # A fine-tune's config often names prediction heads that transformers did not save.
        if not has_heads and getattr(self, "supports_mtp_export", False):
            type(self).no_mtp = True
        construct(self, *arguments, **options)
        # It reads the config through transformers, which drops old keys that it still looks for.
        for key, value in json.loads((self.dir_model / "config.json").read_bytes()).items():
            self.hparams.setdefault(key, value)
        if isinstance(kinds := self.hparams.get("layer_types"), list):
            self.hparams["layer_types"] = [LayerType(x) if x in _OLD_NAMES else x for x in kinds]
        text = self.hparams.get("text_config") or self.hparams
        text.update(implied)
        # It would leave out a YaRN whose factor is null, which is the ratio of the two contexts.
        ropes = text.get("rope_parameters") or text.get("rope_scaling") or {}
        rope = ropes.get("full_attention", ropes)
        if rope.get("rope_type") == "yarn" and rope.get("factor") is None:
            original = rope["original_max_position_embeddings"]
            rope["factor"] = text["max_position_embeddings"] / original
        if rope.get("rope_theta", 1e4) != 1e4 and self.gguf_writer.arch != "clip":
            keep_rope_base(self, rope["rope_theta"])
        # Older releases of llama.cpp load only separate matrices, which may also differ in type.
        self._SHARED_INPUT_MERGES = ()
        if not (pre_tokenizer and hasattr(self, "get_vocab_base_pre")):
            return
        by_hash = self.get_vocab_base_pre

        def by_hash_or_rules(tokenizer: Any) -> str:
            """The converter knows a tokenizer by a hash of its output, so not a new vocabulary."""
            try:
                return by_hash(tokenizer)
            except NotImplementedError:
                return pre_tokenizer

        self.get_vocab_base_pre = by_hash_or_rules

    base.__init__ = constructed


def main() -> None:
    script, settings, *arguments = sys.argv[1:]
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).parent))
    forbid_remote_code()
    converter = runpy.run_path(script)
    adapt(converter, **json.loads(settings))
    converter["main"]()


if __name__ == "__main__":
    main()

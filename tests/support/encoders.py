"""Tiny encoders with a WordPiece vocabulary."""

import json

import transformers

from support import families, tiny

TEXTS = tiny.text(40).splitlines()
CLASSES = {
    "embedding": ("BertModel", {}),
    "reranking": ("BertForSequenceClassification", {"id2label": {0: "LABEL_0"}}),
    "token-classification": ("BertForTokenClassification", {}),
    "masked-lm": ("BertForMaskedLM", {}),
}


def save_encoder(folder, task, pooling="mean"):
    families.save(folder, CLASSES[task][0], **CLASSES[task][1])
    for file in folder.glob("tokenizer*"):
        file.unlink()
    (folder / "chat_template.jinja").unlink()
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *dict.fromkeys(tiny.WORDS)]
    words += [f"[unused{number}]" for number in range(families.VOCABULARY - len(words))]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(folder)
    if task == "embedding":
        kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
        modules = [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (path, kind) in enumerate(kinds.items())
        ]
        (folder / "1_Pooling").mkdir()
        for name, content in {
            "modules.json": modules,
            "1_Pooling/config.json": {"embedding_dimension": 64, "pooling_mode": pooling},
            "config_sentence_transformers.json": {"prompts": {"query": "which ", "document": ""}},
        }.items():
            (folder / name).write_text(json.dumps(content))
    return folder

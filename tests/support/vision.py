"""Tiny models that read pictures, and chats that show them."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers
from PIL import Image

from pipeline.support.files import read_json
from support import families, tiny

# As LLaVA's does, it writes nothing for a turn whose content is a plain string.
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}"
)
SPECIAL = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", "<start>"]
PLACEHOLDER = 378  # the first id past the tiny tokenizer's own
TEXT = {"model_type": "llama", **families.DECODER, **families.SHALLOW}
TOWER = families.PICTURES | {"num_hidden_layers": 1}
MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
FAMILIES = {  # the model's config, the processor's and the image processor's
    "idefics3": (
        {"text_config": TEXT, "vision_config": TOWER | {"patch_size": 4}, "pad_token_id": 2},
        {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        {"image_processor_type": "Idefics3ImageProcessor"}
        | {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
    ),
    "llava": (
        {"text_config": TEXT, "vision_config": {"model_type": "clip_vision_model", **TOWER}}
        | {"vision_feature_layer": -1},
        {"processor_class": "LlavaProcessor", "patch_size": 8},
        {"image_processor_type": "CLIPImageProcessor", "size": 16, "crop_size": 16},
    ),
    "qwen2_vl": (  # its processor has a part for videos
        {"text_config": TEXT | MROPE | {"model_type": "qwen2_vl_text"}}
        | {"vision_config": {"depth": 1, "embed_dim": 64, "hidden_size": 64, "num_heads": 2}},
        {"processor_class": "Qwen2VLProcessor"},
        {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 56 * 56},
    ),
}


def save_model(folder, family):
    settings, processor, image_processor = json.loads(json.dumps(FAMILIES[family]))
    config = transformers.AutoConfig.for_model(family, image_token_id=PLACEHOLDER, **settings)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    named = read_json(folder / "tokenizer_config.json") | {"image_token": "<image>"}
    for name, own in (
        ("tokenizer", named),
        ("processor", processor),
        ("preprocessor", image_processor),
    ):
        (folder / f"{name}_config.json").write_text(json.dumps(own))
    return folder


def png(number):
    pixels = np.random.default_rng(number).integers(256, size=(20, 24, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def path(number):
    return f"pictures/{number}.png"


def reply(number):
    return " ".join(tiny.WORDS[number : 2 * number + 3])


def chat(number, *parts):
    asked = [*parts, {"type": "text", "text": "what is this"}]
    answered = [{"type": "text", "text": reply(number)}]
    turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
    return {"messages": turns}


def shown(number):
    return chat(number, {"type": "image", "path": path(number)})


def save_rows(folder, rows, name="rows.jsonl"):
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    for number in range(24):
        (folder / path(number)).write_bytes(png(number))
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), folder / name)
    else:
        (folder / name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return folder / name

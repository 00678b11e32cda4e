"""Compress a vision-language model on chats with pictures, and have the export describe one.

The pictures are parts of the photographs that scikit-learn and matplotlib bundle. Their captions
are model-written, by the original. Calibration and evaluation share no photograph.
"""

import json
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

import torch
from matplotlib.cbook import get_sample_data
from PIL import Image
from sklearn.datasets import load_sample_image
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from experiments.bench import Bench, Record, arguments, show
from pipeline.support import console
from pipeline.support.files import read_json

QUESTION = "Describe this picture."
NEW_TOKENS = 64
LENGTH = 128  # tokens in a row of text
TEXT_ROWS = 2  # after each row with a picture
SIDE = 512  # pixels
# Left, top and side of a square, as shares of the photograph's shorter side.
SQUARES = [(0, 0, 1), (0.2, 0, 0.6), (0, 0.4, 0.6), (0.4, 0.3, 0.6)]


def save_pictures(folder: Path, name: str, photograph: Image.Image) -> list[Path]:
    files, unit = [], min(photograph.size)
    for number, (left, top, side) in enumerate(SQUARES):
        box = (left * unit, top * unit, (left + side) * unit, (top + side) * unit)
        files.append(folder / f"{name}-{number}.png")
        photograph.crop(box).resize((SIDE, SIDE)).save(files[-1])
    return files


def question(picture: Path) -> Record:
    parts = [{"type": "image", "path": str(picture)}, {"type": "text", "text": QUESTION}]
    return {"role": "user", "content": parts}


def describe_in_transformers(model: str | Path, pictures: list[Path]) -> list[str]:
    """Greedily, with the stock model and the processor from the same folder."""
    processor: Any = AutoProcessor.from_pretrained(model)
    module: Any = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    inputs = processor.apply_chat_template(
        [[question(picture)] for picture in pictures],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"do_image_splitting": False},
    )
    ids = module.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)
    texts = processor.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return [text.strip() for text in texts]


def describe_in_llamacpp(output: Path, picture: Path) -> str:
    [projector] = output.glob("*mmproj*.gguf")
    command = ["llama-mtmd-cli", "-m", output / "model.gguf", "--mmproj", projector]
    command += ["--image", picture, "-p", QUESTION, "-n", NEW_TOKENS, "--temp", 0, "--no-warmup"]
    command += ["--threads", torch.get_num_threads()]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout.strip()


def write_rows(bench: Bench, name: str, pictures: list[Path], text: Path) -> Record:
    """Each chat is followed by some of the text. Returns the captions, by picture."""
    tokenizer = AutoTokenizer.from_pretrained(bench.args.model)
    ids = tokenizer(text.read_text("utf-8")[:100_000], verbose=False).input_ids
    captions, size = describe_in_transformers(bench.args.model, pictures), TEXT_ROWS * LENGTH
    rows: list[Record] = []
    for number, (picture, caption) in enumerate(zip(pictures, captions, strict=True)):
        rows.append({"messages": [question(picture), {"role": "assistant", "content": caption}]})
        rows.append({"text": tokenizer.decode(ids[number * size : (number + 1) * size])})
    lines = [f"{json.dumps(row)}\n" for row in rows]
    (bench.folder / f"{name}.jsonl").write_text("".join(lines), "utf-8")
    return {picture.name: caption for picture, caption in zip(pictures, captions, strict=True)}


def compress(bench: Bench, calibration_pictures: int, evaluation_pictures: int) -> Record:
    """The last picture for calibration goes to the search split, which a run must have."""
    target, rows = bench.args.target, 1 + TEXT_ROWS
    timing = bench.compress(
        target,
        f"target={target}",
        f"objective.ratio={bench.args.ratio}",
        f"data.path={bench.folder / 'calibration.jsonl'}",
        f"data.report_path={bench.folder / 'evaluation.jsonl'}",
        f"data.length={LENGTH}",
        f"data.samples={(calibration_pictures - 1) * rows}",
        f"data.gradient_samples={3 * rows}",
        "data.search_samples=2",
        f"data.report_samples={evaluation_pictures * rows}",
        "data.processor={do_image_splitting:false}",
        "search.trials=0",
        "evaluate.uniform=false",
        "evaluate.speed=false",
        *bench.args.overrides,
    )
    metrics = read_json(bench.folder / target / "metrics.json")
    figures = ("bytes", "kl", "kl_stderr", "kl_pictures", "kl_pictures_stderr", "top1")
    return {key: metrics[key] for key in figures} | timing


def describe(bench: Bench, picture: Path) -> Record:
    output = bench.folder / bench.args.target
    if bench.args.target == "llamacpp":
        return {"text": describe_in_llamacpp(output, picture)}
    return {"text": describe_in_transformers(output / "model", [picture])[0]}


def main() -> None:
    parser = arguments(__doc__, scored=False)
    parser.set_defaults(model="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--evaluation", type=Path, required=True, help="text for the report rows")
    parser.add_argument("--target", choices=["transformers", "llamacpp"], default="transformers")
    parser.add_argument("--ratio", type=float, default=1.75, help="objective.ratio")
    parser.add_argument("--overrides", nargs="*", default=[], help="further settings for the run")
    args = parser.parse_args()
    bench = Bench(args, "vision-language")
    console.configure()

    seen = []
    for name in ("china", "flower"):
        seen += save_pictures(bench.folder, name, Image.fromarray(load_sample_image(f"{name}.jpg")))
    with Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)) as portrait:
        unseen = save_pictures(bench.folder, "portrait", portrait)
    bench.step("calibration", partial(write_rows, bench, "calibration", seen, args.calibration))
    captions = bench.step(
        "evaluation", partial(write_rows, bench, "evaluation", unseen, args.evaluation)
    )
    show({args.target: bench.step(args.target, partial(compress, bench, len(seen), len(unseen)))})
    described = bench.step(f"{args.target}-description", partial(describe, bench, unseen[0]))
    if captions and described:
        print(f"{unseen[0].name}, by the original: {captions[unseen[0].name]}")
        print(f"{unseen[0].name}, by the export: {described['text']}")


if __name__ == "__main__":
    main()

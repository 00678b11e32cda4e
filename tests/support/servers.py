"""vLLM and SGLang as judges. Their pins clash with ours, so only their source is fetched."""

import json
import os
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock
from safetensors.torch import load_file

RELEASES = {"vllm": "0.35.0", "sglang": "1.0.1"}
# What they import on the way to their loaders, besides the project's own packages.
_NEEDS = """blake3 cbor2 einops jiter lark llguidance msgspec openai oss-harmony partial-json-parser
prometheus_client py-cpuinfo pybase64 python-json-logger pyzmq setproctitle sniffio tiktoken
uvloop"""


def source_of(server):
    """A folder with the Python files of its wheel."""
    folder = Path(__file__).parents[2] / ".tools" / f"{server}-{RELEASES[server]}"
    folder.mkdir(parents=True, exist_ok=True)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    with FileLock(folder / "lock"):
        if not (folder / "done").exists():
            download = ["download", "--no-deps", "--only-binary=:all:", "--dest", folder]
            subprocess.run([*pip, *download, f"{server}=={RELEASES[server]}"], check=True)
            wheel = next(folder.glob("*.whl"))
            with zipfile.ZipFile(wheel) as archive:
                wanted = (".py", ".json", ".jinja", "METADATA")
                archive.extractall(folder, [x for x in archive.namelist() if x.endswith(wanted)])
                for name in archive.namelist():  # SGLang looks for the folders of its kernels
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
            wheel.unlink()
            install = ["install", "--no-deps", "--upgrade", "--target", folder]
            subprocess.run([*pip, *install, *_NEEDS.split()], check=True)
            (folder / "done").touch()
    return folder


@contextmanager
def judge(server, home, capability=8.0):
    """Gives a function from an export and a number of ranks to the server's verdict."""
    environment = os.environ | {
        "PYTHONPATH": str(source_of(server)),
        "HOME": str(home),  # for their caches
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
    }
    command = [
        sys.executable,
        Path(__file__).parent / f"scripts/{server}_judge.py",
        str(capability),
    ]
    log, pipes = home / f"{server}.log", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        log.open("w") as errors,
        subprocess.Popen(command, env=environment, stderr=errors, text=True, **pipes) as process,
    ):

        def ask(folder, ranks=1, drafts=False):
            print(
                json.dumps([str(folder), ranks, *[True] * drafts]), file=process.stdin, flush=True
            )
            answer = process.stdout.readline()
            assert answer, log.read_text()[-3000:]
            verdict = json.loads(answer)
            return verdict if "error" in verdict else verdict | _losses(folder, verdict, ranks)

        yield ask


def _losses(folder, verdict, ranks):
    """An error, if the server has passed over some codes or over a head of the model's own."""
    tensors = load_file(folder / "model.safetensors")
    sums = {name: int(own.flatten().view(torch.uint8).sum()) for name, own in tensors.items()}
    codes = sum(own for name, own in sums.items() if name.endswith("weight_packed"))
    # With several ranks, some layers are on each of them.
    if verdict["codes"] < codes or (ranks == 1 and verdict["codes"] > codes):
        return {"error": f"the codes add up to {verdict['codes']}, and in the file to {codes}"}
    for name, own in tensors.items():
        is_head = name.endswith("lm_head.weight") and own.dtype == torch.bfloat16
        if is_head and ranks == 1 and sums[name] not in verdict["tables"]:
            return {"error": f"{name} is passed over"}
    return {}

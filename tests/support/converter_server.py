"""Runs llama.cpp's converter for each line of input, in a fork, so that torch is imported once.

A line is the launcher's arguments in JSON. The answer is a line with the exit code and the log.
"""

import json
import os
import runpy
import sys
import tempfile
import traceback
from pathlib import Path


def serve(launcher, script):
    sys.path.insert(0, str(Path(script).parent))
    runpy.run_path(script)
    import torch._dynamo  # noqa: F401 (its lazy tensors need this)
    from transformers import AutoConfig, AutoTokenizer, LlamaTokenizer  # noqa: F401

    for line in sys.stdin:
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            if not (child := os.fork()):
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
                sys.argv = [launcher, *json.loads(line)]
                try:
                    runpy.run_path(launcher, run_name="__main__")
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            log.seek(0)
            print(json.dumps([code, log.read()]), flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])

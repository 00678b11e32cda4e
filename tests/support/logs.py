"""Reads the log of a llama.cpp program, with none of its lines lost."""

import subprocess
import threading

from support.tiers import program

_PATIENCE_SECONDS = 300


def log_until(words, name, model, *arguments):
    """The log, up to the line with these words. The program must then wait for its input.

    A thread writes llama.cpp's log, and the program exits without waiting for it. So its input is
    held open until that line has come.
    """
    command, lines = list(map(str, [program(name), "-m", model, *arguments])), []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, **pipes, encoding="utf-8", errors="replace") as process:
        timer = threading.Timer(_PATIENCE_SECONDS, process.kill)
        timer.start()
        try:
            for line in process.stdout:
                lines.append(line)
                if words in line:
                    return "".join(lines)
        finally:
            timer.cancel()
            process.kill()
    raise AssertionError(f"{name} never wrote {words!r}:\n{''.join(lines)[-3000:]}")

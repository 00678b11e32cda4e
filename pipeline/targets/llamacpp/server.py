"""A file in llama-server, on this machine alone, for as long as it is asked things."""

import contextlib
import http.client
import json
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pipeline.support.console import progress
from pipeline.support.errors import UserError
from pipeline.targets.llamacpp import programs
from pipeline.targets.stored import Pair

_HOST = "127.0.0.1"
_GREEDY = {"temperature": 0, "samplers": ["temperature"]}  # whatever sampling the file asks for
_CERTAIN = 1e9  # a bias on a logit
_REMEDY = "Update llama.cpp, lower objective.context, or leave evaluate.tasks out."


@dataclass(frozen=True)
class LlamaServer:
    name: str
    port: int
    key: str  # so that no other user of the machine can ask it
    vocabulary: int  # at least, with the rows that pad it
    whole_token: int  # any that is whole characters

    def request(self, route: str, body: Any = None) -> tuple[int, Any]:
        with contextlib.closing(http.client.HTTPConnection(_HOST, self.port)) as connection:
            headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
            connection.request("POST" if body else "GET", route, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, json.loads(response.read().decode(errors="replace"))

    def _completion(self, prompt: list[int], count: int, **options: Any) -> dict[str, Any]:
        """Empty if it fails, as it does when what it writes is not UTF-8."""
        body = {"prompt": prompt, "n_predict": count, "cache_prompt": True}
        try:
            status, reply = self.request("/completion", body | _GREEDY | options)
        except (OSError, http.client.HTTPException) as error:
            raise UserError(f"{self.name} stopped answering ({error}). {_REMEDY}") from None
        return reply if status == http.client.OK else {}

    def _forced(self, prompt: list[int], token: int, listed: int) -> list[Any]:
        """The server scores no prompt. It does score a token that a bias has made it write."""
        reply = self._completion(prompt, 1, n_probs=listed, logit_bias=[[token, _CERTAIN]])
        return reply.get("completion_probabilities") or []

    def _likeliest(self, prompt: list[int], count: int) -> list[Any]:
        """Of the next tokens. This way shows those that are a part of a character too."""
        if not (written := self._forced(prompt, self.whole_token, count)):
            raise UserError(f"{self.name} refuses a prompt of {len(prompt):,} tokens. {_REMEDY}")
        return written[0]["top_logprobs"]

    def _next_token(self, prompt: list[int], token: int) -> tuple[float, bool]:
        if written := self._forced(prompt, token, 1):
            return written[0]["logprob"], written[0]["top_logprobs"][0]["id"] == token
        ranked = self._likeliest(prompt, self.vocabulary)
        return next(x["logprob"] for x in ranked if x["id"] == token), ranked[0]["id"] == token

    def log_likelihoods(self, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
        scores = {}
        # In this order, a prompt finds most of itself in the server's cache.
        for number in progress(sorted(range(len(pairs)), key=pairs.__getitem__), "evaluate, tasks"):
            context, sequel = pairs[number]
            each = [self._next_token(context + sequel[:at], x) for at, x in enumerate(sequel)]
            scores[number] = sum(score for score, _ in each), all(is_top for _, is_top in each)
        return [scores[number] for number in range(len(pairs))]

    def continued(
        self, prompts: Sequence[list[int]], count: int, until: Sequence[str]
    ) -> list[list[int]]:
        return [self._answer(ids, count, until) for ids in progress(prompts, "evaluate, tasks")]

    def _answer(self, prompt: list[int], count: int, until: Sequence[str]) -> list[int]:
        if reply := self._completion(prompt, count, stop=list(until), return_tokens=True):
            return reply["tokens"]
        ids = list[int]()  # a token at a time, up to one with no text, such as a stop token
        while len(ids) < count and (top := self._likeliest(prompt + ids, 1)[0])["bytes"]:
            ids.append(top["id"])
        return ids


@contextlib.contextmanager
def serving(path: Path, context: int, tokenizer: Any, *others: str) -> Iterator[LlamaServer | None]:
    """None where llama-server is not installed. `others` are further options for it."""
    if not (release := programs.version(programs.SERVES)):
        yield None
        return
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    whole = tokenizer("a", add_special_tokens=False).input_ids[-1]
    server = LlamaServer(release, port, secrets.token_hex(16), 2 * len(tokenizer), whole)
    command = (programs.SERVES, "-m", path, "--host", _HOST, "--port", port, "-np", 1)
    options = ("-c", context + 1, "-t", torch.get_num_threads(), "--cache-ram", 0, "--offline")
    with (
        tempfile.TemporaryFile("w+", errors="replace") as said,
        subprocess.Popen(
            list(map(str, command + options + others)),
            stdin=subprocess.DEVNULL,
            stdout=said,
            stderr=said,
            env=programs.environment() | {"LLAMA_API_KEY": server.key},
        ) as process,
    ):
        try:
            while not _is_ready(server):
                if process.poll() is not None:
                    said.seek(0)
                    cause = programs.cause(said.read(), process.returncode)
                    raise UserError(f"{release} cannot serve {path.name} ({cause}). {_REMEDY}")
                time.sleep(0.05)
            yield server
        finally:
            process.kill()


def _is_ready(server: LlamaServer) -> bool:
    try:
        return server.request("/health")[0] == http.client.OK
    except (OSError, ValueError, http.client.HTTPException):
        return False

"""What the judges of GPU servers share: stand-ins for compiled libraries, and a way to be asked."""

import importlib.abc
import importlib.util
import json
import os
import sys
import traceback
from unittest import mock

import torch
from transformers.utils import is_torchvision_available


class StandIn(mock.MagicMock):
    def __mro_entries__(self, bases):
        return ()  # so that a class may be derived from it


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, absent):
        self.absent = absent

    def find_spec(self, name, path, target=None):
        if any(name == absent or name.startswith(f"{absent}.") for absent in self.absent):
            return importlib.util.spec_from_loader(name, self, is_package=True)
        return None

    def create_module(self, spec):
        module = StandIn(__spec__=spec, __path__=[], __version__="0")
        for name in ("indexed", "grouped_contiguous", "grouped_masked"):  # Humming's products
            getattr(module.GemmType, name.upper()).value = name
        return module

    def exec_module(self, module):
        pass


def forbid_network(event, args):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        raise PermissionError(f"the judge uses no network: {event}")


def isolate(absent):
    """Returns the only way to the standard output, since the servers log there."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.addaudithook(forbid_network)
    is_torchvision_available()  # transformers remembers the answer, and so ignores the stand-in
    sys.meta_path.insert(0, StandIns(absent))
    return answers


def byte_sum(tensor):
    return int(tensor.data.contiguous().view(torch.uint8).sum())


def contents(model):
    """Sums of bytes, which do not depend on where the loader has put them or how it pads."""
    named = dict(model.named_parameters(remove_duplicate=False))
    packed = [own for name, own in model.named_parameters() if name.endswith("weight_packed")]
    tables = [own for name, own in named.items() if own.ndim == 2 and ".layers." not in name]
    return {"codes": sum(map(byte_sum, packed)), "tables": list(map(byte_sum, tables))}


def serve(load, answers):
    """Each line of input is the arguments of `load`, and is answered by a line. Both are JSON."""
    for line in sys.stdin:
        try:
            verdict = load(*json.loads(line))
        except Exception:
            verdict = {"error": traceback.format_exc(-6)}
        print(json.dumps(verdict), file=answers, flush=True)

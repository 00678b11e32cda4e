"""Failures are called what they are, and numbers that would overflow are refused."""

import errno
import os
import sqlite3

import numpy as np
import pytest
import torch
from support.samples import SAMPLES, skeleton

import pipeline
from pipeline.cli.overrides import config_from
from pipeline.support.errors import UserError, exit_code_of, parsing


def fill_the_gpu():
    raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB")


def blame_the_input():
    try:
        torch.empty(2**60, dtype=torch.uint8)
    except RuntimeError:
        raise UserError("Cannot build the model.") from None


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: np.empty(2**60, np.uint8),
        fill_the_gpu,
        blame_the_input,
    ],
)
def test_running_out_of_memory_is_a_message_with_remedies(allocate, capsys):
    def work():
        with parsing("The file", "Copy it again."):
            allocate()

    assert exit_code_of(work) == 1
    message = capsys.readouterr().err
    assert message.startswith("error: out of memory")
    assert "memory.limit" in message
    assert "damaged" not in message


@pytest.mark.parametrize(
    "cause",
    [
        OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
        OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)),
        sqlite3.OperationalError("database or disk is full"),
        RuntimeError("Error while serializing: I/O error: No space left on device (os error 28)"),
    ],
    ids=["full", "quota", "sqlite", "safetensors"],
)
def test_a_full_disk_is_not_blamed_on_the_input(cause, capsys):
    def work():
        try:
            raise cause
        except Exception:
            raise UserError("Cannot load the tokenizer.") from None

    assert exit_code_of(work) == 1
    assert str(cause) in capsys.readouterr().err


def test_a_bug_keeps_its_traceback():
    with pytest.raises(RuntimeError, match="invalid for input"):
        exit_code_of(lambda: torch.zeros(3).view(2))


def test_only_a_fault_of_the_file_is_called_damage(monkeypatch):
    def refuse(*tensors):
        raise RuntimeError("can't start new thread")

    with pytest.raises(UserError, match="damaged"), parsing("The file", "Copy it again."):
        torch.zeros(3).view(2)
    monkeypatch.setattr(torch.utils, "swap_tensors", refuse)
    with pytest.raises(RuntimeError, match="new thread"):
        pipeline.load(SAMPLES / "native.safetensors", model=skeleton())


@pytest.mark.parametrize(
    "override",
    [
        "objective.bits=1e308",
        "objective.ratio=1e-320",
        "objective.memory_mb=1e308",
        "objective.cost_weight=1e308",
        f"objective.context={10**400}",
        f"objective.max_bytes={10**400}",
        f"memory.limit={10**400}GB",
        f"data.samples={2**63}",
        "quantize.damping=1e308",
        "quantize.train_rate=1e6",
        "hardware.bandwidth_gb_s=1e-320",
        "hardware.ns_per_weight={Q8_0:1e308}",
    ],
    ids=lambda override: override[:30],
)
def test_a_number_that_would_overflow_is_refused_by_its_key(override):
    with pytest.raises(UserError, match=f"{override.partition('=')[0]}.*(out of range|less than)"):
        config_from(["+model=llama", "+hardware=laptop", override])

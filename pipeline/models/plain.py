"""Any source as an ordinary checkpoint folder, for tools that read nothing else."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pipeline.models.model import Model, state_of
from pipeline.models.sources.computed import with_parameters
from pipeline.support.files import write_json
from pipeline.support.tensorfiles import stream_tensors


@contextlib.contextmanager
def plain_folder(model: Model, scratch: Path) -> Iterator[Path]:
    """Float safetensors under the checkpoint's own names, with the config and companions.

    An ordinary checkpoint gives its own folder. Any other is written under `scratch`, a tensor at
    a time, and removed afterwards.
    """
    checkpoint = model.checkpoint
    assert checkpoint
    if checkpoint.plain:
        yield checkpoint.folder
        return
    if not checkpoint.shards:  # a module that the caller loaded
        state = state_of(model.module)
        groups = ({name: tensor.to("meta")} for name, tensor in state.items())
        checkpoint = with_parameters(checkpoint, model.module, groups, model.tensor)
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="plain-", dir=scratch) as name:
        folder = Path(name)
        slots = {key: (stored.dtype, stored.shape) for key, stored in checkpoint.tensors.items()}
        tensors = ((key, checkpoint.load([key])[key]) for key in slots)
        stream_tensors(folder / "model.safetensors", slots, tensors)
        write_json(folder / "config.json", checkpoint.settings)
        checkpoint.copy_companions(folder)
        for card in checkpoint.folder.glob("README.md"):
            shutil.copyfile(card, folder / card.name)
        yield folder

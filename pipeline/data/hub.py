"""The rows of a data set on the Hugging Face hub, streamed by `datasets`."""

from collections.abc import Iterator
from typing import Any

from pipeline.data.places import HUB_NAME
from pipeline.data.records import without_padding
from pipeline.support.errors import UserError


def hub_rows(path: str, decode_images: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row with the full name of its split. `datasets` runs no script of a data set's."""
    import datasets

    match = HUB_NAME.fullmatch(path)
    assert match
    name, configuration, split, revision = match.groups()
    try:
        splits = datasets.load_dataset(
            name, configuration or None, revision=revision, streaming=True
        )
        split = split or (next(iter(splits)) if len(splits) == 1 else "train")
        if split not in splits:
            raise ValueError(f"It has no split {split}. Its splits are: {', '.join(splits)}.")
        rows = splits[split]
        origin = f"{name}:{rows.config_name}:{split}@{revision or 'main'}"
        if rows.features and not decode_images:
            rows = rows.decode(False)  # audio and video would need libraries of their own
    except Exception as error:  # the hub client and its HTTP library raise many unrelated types
        reason = " ".join(str(error).partition("Example of usage")[0].split())
        raise UserError(
            f"The data {path} does not exist here, and the Hugging Face hub does not serve it "
            f"({reason}). Check the path, or write owner/name:configuration:split@revision. For a "
            "gated data set run `hf auth login`."
        ) from None
    try:
        for row in rows:
            yield origin, without_padding(row)
    except Exception as error:  # its message may quote a row
        raise UserError(
            f"The rows of {origin} cannot be read ({type(error).__name__}). Check the connection, "
            "or download the files and give their path."
        ) from None

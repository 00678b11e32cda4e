"""Images and their labels, from folders or from tables that hold them."""

import io
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image, ImageChops, ImageOps

from pipeline.data.hub import hub_rows
from pipeline.data.places import IMAGES, TABLES, suffix
from pipeline.data.records import rows_of
from pipeline.data.sources import Source
from pipeline.support.errors import UserError, gist

Labelled = tuple[Image.Image, Any]


def images(source: Source, seed: int) -> Iterator[Labelled]:
    """A subfolder's name is the label of the images in it. Folders are shuffled, being sorted."""
    if source.path is None:
        yield from _stand_ins(seed)
    elif pictures := [file for file in source.files if suffix(file) in IMAGES]:
        if others := [file for file in source.files if suffix(file) not in IMAGES]:
            source.note("files not read", *others)
        random.Random(seed).shuffle(pictures)
        for file in pictures:
            source.record("files", file.name)  # its folder's name is a label
            label = file.parent.name if Path(source.path) in file.parent.parents else None
            yield open_image(file, file), label
    else:
        tables = [file for file in source.files if suffix(file) in TABLES]
        local = ((str(file), row) for file in tables for row in rows_of(file))
        rows = local if source.files else hub_rows(source.path, decode_images=True)
        for origin, row in rows:
            source.record("files", origin)
            if isinstance(row, dict):
                yield from _stored(row, origin, source)


def _stored(row: dict[str, Any], origin: str, source: Source) -> Iterator[Labelled]:
    """The row's first image, if it has one."""
    label = "label" if "label" in row else "labels"
    for name, cell in row.items():
        if isinstance(cell, dict) and cell.get("bytes"):
            cell = open_image(io.BytesIO(cell["bytes"]), origin)
        if isinstance(cell, Image.Image):
            source.record("fields", name, *row.keys() & {label})
            if unused := sorted(row.keys() - {name, label}):
                source.note("fields not used", *unused)
            yield cell.convert("RGB"), row.get(label)
            return


def open_image(file: Any, origin: object) -> Image.Image:
    try:
        with Image.open(file) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read an image in {origin} ({gist(error)}). Remove it.") from None


def _stand_ins(seed: int) -> Iterator[Labelled]:
    """Crops of the photograph that matplotlib ships, turned and recoloured at random."""
    from matplotlib.cbook import get_sample_data

    photo = open_image(get_sample_data("grace_hopper.jpg", asfileobj=False), "matplotlib")
    rng = random.Random(seed)
    while True:
        side = round(min(photo.size) * rng.uniform(0.25, 1))
        left, top = (rng.randint(0, extent - side) for extent in photo.size)
        crop = photo.crop((left, top, left + side, top + side)).rotate(90 * rng.randrange(4))
        crop = Image.merge("RGB", rng.sample(crop.split(), 3))
        yield ImageChops.invert(crop) if rng.random() < 0.25 else crop, None

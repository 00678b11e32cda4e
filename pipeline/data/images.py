"""Images and their labels, from folders or from tables that hold them."""

import io
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from pipeline.data.places import IMAGES, data_files, suffix
from pipeline.data.records import is_table, rows_of
from pipeline.errors import UserError, gist

Labelled = tuple[Image.Image, Any]


def images(place: Path, seed: int) -> Iterator[Labelled]:
    """A subfolder's name is the label of the images in it. Folders are shuffled, being sorted."""
    files = data_files(place)
    pictures = [file for file in files if suffix(file) in IMAGES]
    random.Random(seed).shuffle(pictures)
    for file in pictures:
        yield _open(file, file), file.parent.name if place in file.parent.parents else None
    for file in () if pictures else filter(is_table, files):
        for row in rows_of(file):
            cells = row.values() if isinstance(row, dict) else ()
            if stored := [c["bytes"] for c in cells if isinstance(c, dict) and c.get("bytes")]:
                yield _open(io.BytesIO(stored[0]), file), row.get("label")


def _open(source: Any, file: Path) -> Image.Image:
    try:
        with Image.open(source) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read an image in {file} ({gist(error)}). Remove it.") from None


def stand_in_images(seed: int) -> Iterator[Labelled]:
    """Random crops of the three photographs that scikit-learn and matplotlib ship."""
    from matplotlib.cbook import get_sample_data
    from sklearn.datasets import load_sample_images

    photos = [Image.fromarray(array) for array in load_sample_images().images]
    photos.append(Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).convert("RGB"))
    rng = random.Random(seed)
    while True:
        photo = rng.choice(photos)
        side = round(min(photo.size) * rng.uniform(0.25, 1))
        left, top = (rng.randint(0, extent - side) for extent in photo.size)
        crop = photo.crop((left, top, left + side, top + side))
        yield ImageOps.mirror(crop) if rng.random() < 0.5 else crop, None

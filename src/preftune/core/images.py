"""Decodes and hashes images, and makes the ids that represent one in a prompt. Pillow is imported at first use."""

from __future__ import annotations

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from preftune.core.errors import InputError, first_line
from preftune.core.types import Example, PromptImage, Tokens

# Pillow hands some other formats to outside programs.
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM"


class ImageError(Exception):
    """An image that cannot be used. The message is written to follow the image's name."""


def pillow() -> Any:
    """Import and return `PIL.Image`, or raise `InputError` that says how to install it."""
    try:
        from PIL import Image
    except ImportError:
        raise InputError(
            "The data has images, which need two packages. Install them with `pip install pillow num2words`."
        ) from None
    return Image


def decode(content: str | bytes, max_pixels: int | None = None) -> Any:
    """Decode a path or a file's bytes to an RGB image, or raise `ImageError`.

    The size is checked before any pixel is decoded.
    """
    library = pillow()
    try:
        if isinstance(content, str) and not Path(content).is_file():
            raise ImageError("is not there. Correct the path, or set data.image_root to the folder that it starts in")
        with library.open(content if isinstance(content, str) else io.BytesIO(content), formats=_FORMATS) as image:
            if max_pixels and image.width * image.height > max_pixels:
                raise ImageError(
                    f"has {image.width:,} x {image.height:,} pixels, and the limit is {max_pixels:,}. "
                    "Make it smaller, or raise data.max_pixels"
                )
            if getattr(image, "is_animated", False) and image.format != "MPO":  # a camera's JPEG with a preview
                raise ImageError("has several frames or pages. Save the one that you mean as a file of its own")
            return as_seen(image)
    except library.DecompressionBombError:
        raise ImageError("has more pixels than Pillow will open. Make it smaller") from None
    except library.UnidentifiedImageError:
        raise ImageError(f"is damaged, or none of {', '.join(_FORMATS)}. Save it again") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:  # the last is AVIF's
        raise ImageError(f"cannot be read ({first_line(error)}). Save it again") from None


def as_seen(image: Any) -> Any:
    """Return the image as a viewer shows it: rotated by its EXIF tag, in RGB, with transparency on white."""
    from PIL import Image, ImageOps

    has_16_bits = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    image = ImageOps.exif_transpose(image)
    if has_16_bits:  # converting would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its pixels have 32 bits, which do not say what is white: use 8 or 16")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def encode(image: Any, kind: str = "PNG") -> bytes:
    """Return the bytes of the image, saved in the file format `kind`."""
    file = io.BytesIO()
    image.save(file, kind, compress_level=1)
    return file.getvalue()


def pixels_key(image: Any) -> int:
    """Return a hash of the image's pixels, whatever its file format. Run folders store hashes of it: keep it stable."""
    return xxhash.xxh3_64_intdigest(image.tobytes(), seed=image.width)


def open_image(image: PromptImage) -> Any:
    """Decode a prompt's image, and raise `InputError` if it has changed or become unreadable since the data was
    read.
    """
    try:
        decoded = decode(image.content if isinstance(image.content, str) else bytes(image.content))
    except ImageError as error:
        raise InputError(f"{image.name} {error}, and add --resume.") from None
    if pixels_key(decoded) != image.key:
        raise InputError(f"{image.name} has changed since the data was read. Restore it, and add --resume.")
    return decoded


def as_text(image: PromptImage) -> str:
    """Return the image as a path or a data URL, which reads back as the same image."""
    if isinstance(image.content, str):
        return image.content
    with pillow().open(io.BytesIO(content := bytes(image.content)), formats=_FORMATS) as decoded:
        return data_url(content, decoded.get_format_mimetype())


def data_url(content: bytes, kind: str) -> str:
    """Return `content` as a base64 data URL with the MIME type `kind`."""
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def slot_ids(key: int, slots: int, processor: str) -> list[int]:
    """Return `slots` negative ids that represent an image in a prompt, derived from its pixels and processor settings.

    A processor gives every image the same ids. With these, whatever compares prompts by their ids tells images apart:
    trees, caches, the holdout and the resume check.
    """
    both = xxhash.xxh3_64_intdigest(processor.encode(), seed=key)
    return [-1 - (both >> 32 * (slot % 2) & 0x7FFFFFFF) for slot in range(slots)]


def model_ids(example: Example) -> Tokens:
    """Return the prompt's ids, with the negative ids of images replaced by the model's image token."""
    return np.where(example.prompt < 0, example.images[0].token, example.prompt) if example.images else example.prompt

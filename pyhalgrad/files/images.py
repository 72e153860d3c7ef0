"""Reading and writing image files.

imageio does the work, with its tifffile plugin for TIFF and its Pillow plugin for the rest. PNG is
the exception: Pillow cuts 16-bit colour to 8 bits, so PNG goes to libpng through imagecodecs.
"""

import io
import logging
import os
import threading
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .whole_files import replacing

MAX_PIXELS = 500_000_000

# Suffix to format, for writing and for listing a folder. Reading goes by content alone.
FORMATS = {
    ".png": "PNG",
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".jpe": "JPEG",
    ".jfif": "JPEG",
    ".tif": "TIFF",
    ".tiff": "TIFF",
    ".webp": "WEBP",
    ".bmp": "BMP",
}
_PILLOW_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 95, "subsampling": 0},
    "WEBP": {"lossless": True, "exact": True},  # "exact" keeps the colour under alpha 0.
    "BMP": {},
}
# EXIF orientation to (transpose, row step, column step), applied in that order.
_UPRIGHT = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
_PILLOW_LIMIT_LOCK = threading.Lock()
# A fork waits for it, so that the child has the lock free and Pillow's limit in place.
os.register_at_fork(
    before=_PILLOW_LIMIT_LOCK.acquire,
    after_in_parent=_PILLOW_LIMIT_LOCK.release,
    after_in_child=_PILLOW_LIMIT_LOCK.release,
)

# Both log remarks on sound files, such as every interlaced PNG. Real faults arrive as exceptions.
for _library in ("imagecodecs", "tifffile"):
    logging.getLogger(_library).addHandler(logging.NullHandler())


@dataclass(frozen=True)
class StoredImage:
    """Pixels in the file's own type, with the ICC profile that says what their colours mean."""

    pixels: np.ndarray
    profile: bytes | None = None


def imread(path: str | os.PathLike[str]) -> np.ndarray:
    """The image in a file as upright float32, `(H, W)` or `(H, W, C)`, with any alpha last.

    Integer samples are scaled to [0, 1]; a float TIFF keeps its values. A file that is not a whole
    image, or has more than 500 million pixels, raises a `ValueError` that names it.
    """
    return convert(read_stored(path).pixels, np.float32)


def imwrite(
    path: str | os.PathLike[str],
    image: ArrayLike,
    *,
    dtype: DTypeLike | None = None,
    profile: bytes | None = None,
) -> None:
    """Write `(H, W)` or `(H, W, C)` in the format that the suffix names, whole or not at all.

    Samples are stored as `dtype`, by default the image's own type, as far as the format allows:
    TIFF holds any type, PNG uint8 and uint16, and the others uint8. A type that the format lacks
    becomes uint8, where floats are clipped to [0, 1]. `profile` is an ICC profile to embed.
    """
    path, pixels = Path(path), np.asarray(image)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.ndim not in (2, 3) or pixels.size == 0 or pixels.shape[2:] > (4,):
        raise ValueError(
            f"'image' must be (H, W) or (H, W, C) with 1 to 4 channels, not {pixels.shape}"
        )
    if pixels.dtype.kind not in "buf":
        raise TypeError(f"'image' must hold floats or unsigned integers, not {pixels.dtype}")
    kind = format_for(path, alpha=has_alpha(pixels))
    stored = np.dtype(pixels.dtype if dtype is None else dtype).newbyteorder("=")
    if stored.kind == "b" or not (kind == "TIFF" or (kind == "PNG" and stored == np.uint16)):
        stored = np.dtype(np.uint8)
    if stored.kind != "f" and pixels.dtype.kind == "f" and np.isnan(pixels.min()):
        raise ValueError(f"cannot write {path}: the image holds NaN, which only a float TIFF can")
    pixels = convert(pixels, stored)
    encoded = io.BytesIO()  # Encoding is slow, and a kill during it should leave nothing behind.
    try:
        _encode(encoded, kind, pixels, profile)
    except (ValueError, OSError) as error:
        raise ValueError(f"cannot write {path}: {error}") from error
    with replacing(path) as file:
        file.write(encoded.getbuffer())


def image_files(folder: str | os.PathLike[str]) -> list[Path]:
    """The image files directly in a folder, sorted by name. Hidden files are left out."""
    return sorted(path for path in Path(folder).iterdir() if not why_skipped(path))


def why_skipped(path: Path) -> str | None:
    """Why an entry of a folder does not count among its images, if it does not."""
    if path.is_dir():
        return "it is a folder"
    if path.name.startswith("."):
        return "it is hidden"
    if path.suffix.lower() not in FORMATS:
        return "its suffix is not that of a PNG, JPEG, TIFF, WebP or BMP image"
    return "it is not a regular file" if path.exists() and not path.is_file() else None


def has_alpha(image: np.ndarray) -> bool:
    return image.ndim == 3 and image.shape[2] in (2, 4)


def split_alpha(image: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The grey `(H, W)` or colour `(H, W, 3)` part of a file's pixels, and its alpha if any."""
    if not has_alpha(image):
        return image, None
    return image[..., 0] if image.shape[2] == 2 else image[..., :3], image[..., -1]


def format_for(path: Path, *, alpha: bool = False) -> str:
    """The format that `path` would be written in; raises if it has none that can hold the image."""
    kind = FORMATS.get(path.suffix.lower())
    if kind is None:
        raise ValueError(f"cannot write {path}: the suffix must be one of {', '.join(FORMATS)}")
    if alpha and kind in ("JPEG", "BMP"):
        raise ValueError(f"cannot write {path}: {kind} has no alpha; use .png, .tif or .webp")
    return kind


def convert(pixels: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """`pixels` as a C-ordered `dtype`, where an integer type's largest value stands for 1."""
    dtype = np.dtype(dtype)
    if pixels.dtype == dtype:
        return np.ascontiguousarray(pixels)
    white = 1 if pixels.dtype.kind in "bf" else np.iinfo(pixels.dtype).max
    scaled = np.divide(pixels, white, dtype=np.promote_types(dtype, np.float32), order="C")
    if dtype.kind == "f":
        return scaled.astype(dtype, copy=False)
    limits = np.iinfo(dtype.name)
    np.clip(scaled, -1 if limits.min else 0, 1, out=scaled)
    scaled *= limits.max
    return np.rint(scaled, out=scaled).astype(dtype)


def read_stored(path: str | os.PathLike[str]) -> StoredImage:
    """As `imread`, but with the samples in the type that the file has."""
    with open(os.fspath(path), "rb") as file:
        decode = _DECODERS.get(file.read(2))
        if decode is None:
            raise ValueError(f"cannot read {path}: it is not a PNG, JPEG, TIFF, WebP or BMP image")
        file.seek(0)
        try:
            pixels, orientation, profile = decode(file)
        except (MemoryError, ImportError):
            raise
        except Exception as error:  # Decoders report damage with exceptions of every type.
            raise ValueError(f"cannot read {path}: {error}") from error
    transpose, rows, columns = _UPRIGHT.get(orientation, (False, 1, 1))
    return StoredImage((pixels.swapaxes(0, 1) if transpose else pixels)[::rows, ::columns], profile)


# Pixels, EXIF orientation and ICC profile.
_Decoded = tuple[np.ndarray, int, bytes | None]


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width}x{height} is past the limit of {MAX_PIXELS // 10**6} megapixels")


def _decode_png(file: IO[bytes]) -> _Decoded:
    import imagecodecs
    from PIL import ExifTags, Image, PngImagePlugin

    try:
        header = PngImagePlugin.PngImageFile(file)
        _check_size(*header.size)
        file.seek(0)
        pixels = imagecodecs.png_decode(file.read())
    except (SyntaxError, OSError, imagecodecs.PngError) as error:
        raise ValueError(f"the PNG is truncated or damaged ({error})") from error
    exif = Image.Image.getexif(header)  # PngImageFile's own method would decode the pixels again.
    return pixels, exif.get(ExifTags.Base.Orientation, 1), header.info.get("icc_profile")


def _decode_with_pillow(file: IO[bytes]) -> _Decoded:
    import imageio.v3 as iio
    from PIL import Image

    # Pillow's own size limit is a global, and lower than ours. Opening reads only the header.
    with _PILLOW_LIMIT_LOCK:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            reader: Any = iio.imopen(file, "r", plugin="pillow")
        except OSError as error:
            raise ValueError("it is truncated or damaged") from error
        finally:
            Image.MAX_IMAGE_PIXELS = limit
    with reader:
        height, width = reader.properties(index=0).shape[:2]
        _check_size(width, height)
        tags = reader.metadata(index=0, exclude_applied=False)
        cmyk = tags["mode"] == "CMYK"
        pixels = reader.read(index=0, mode="RGB" if cmyk else None)
    return pixels, tags.get("Orientation", 1), None if cmyk else tags.get("icc_profile")


def _decode_tiff(file: IO[bytes]) -> _Decoded:
    import imageio.v3 as iio
    import tifffile

    size = os.fstat(file.fileno()).st_size
    try:
        reader: Any = iio.imopen(file, "r", plugin="tifffile")
        tags = reader.metadata(index=..., page=0)
        width, height = tags["ImageWidth"], tags["ImageLength"]
    except (OSError, LookupError, tifffile.TiffFileError) as error:
        raise ValueError("the TIFF is truncated or damaged") from error
    with reader:
        _check_size(width, height)
        if tags.get("NewSubfileType", 0) & tifffile.FILETYPE.REDUCEDIMAGE:
            raise ValueError("it starts with a preview, as camera raw files do; export it as TIFF")
        piece = "Tile" if "TileOffsets" in tags else "Strip"
        ends = np.add(tags.get(f"{piece}Offsets", size + 1), tags.get(f"{piece}ByteCounts", 0))
        if ends.max() > size:  # Some codecs would fill the missing rows with black.
            raise ValueError("the TIFF is truncated")
        # Later pages of another size are thumbnails; of this size they are data, and would be lost.
        pages = reader.properties(index=..., page=...)
        stack = pages.n_images > 1 and reader.properties(index=..., page=1).shape == pages.shape[1:]
        if stack or tags.get("ImageDepth", 1) > 1:
            raise ValueError("the TIFF is a stack of images; save each in a file of its own")
        if tags.get("SamplesPerPixel", 1) > 5:
            raise ValueError(f"the TIFF has {tags['SamplesPerPixel']} channels; expected 1 to 4")
        samples = reader.read(index=..., page=0)
    if samples.ndim == 3 and tags["planar_configuration"] == tifffile.PLANARCONFIG.SEPARATE:
        samples = np.moveaxis(samples, 0, -1)
    cmyk = tags.get("PhotometricInterpretation") == tifffile.PHOTOMETRIC.SEPARATED
    profile = None if cmyk else tags.get("InterColorProfile")
    return _tiff_pixels(samples, tags), tags.get("Orientation", 1), profile


# By a file's first two bytes.
_DECODERS = {
    b"\x89P": _decode_png,
    b"II": _decode_tiff,
    b"MM": _decode_tiff,
    b"\xff\xd8": _decode_with_pillow,
    b"RI": _decode_with_pillow,
    b"BM": _decode_with_pillow,
}


def _tiff_pixels(samples: np.ndarray, tags: dict[str, Any]) -> np.ndarray:
    """Grey or RGB over the type's whole range, with straight alpha, from a TIFF's raw samples."""
    from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

    model = PHOTOMETRIC(tags.get("PhotometricInterpretation", PHOTOMETRIC.MINISBLACK))
    if model == PHOTOMETRIC.YCBCR and tags["compression"] == COMPRESSION.JPEG:
        model = PHOTOMETRIC.RGB  # The JPEG decoder has converted it.
    if model == PHOTOMETRIC.PALETTE:
        palette = np.reshape(tags["ColorMap"], (3, -1)).T.astype(np.uint16)
        return (palette >> 8).astype(np.uint8)[samples.astype(np.intp)]
    known = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB, PHOTOMETRIC.SEPARATED)
    if model not in known or samples.dtype.kind == "c":
        raise ValueError(f"the TIFF holds {model.name} {samples.dtype} samples; save it as RGB")

    dtype = np.dtype(np.uint8) if samples.dtype.kind == "b" else samples.dtype
    bits = int(np.max(tags.get("BitsPerSample", 1)))
    narrow = dtype.kind == "u" and bits < 8 * dtype.itemsize
    premultiplied = tuple(np.atleast_1d(tags.get("ExtraSamples", ()))) == (EXTRASAMPLE.ASSOCALPHA,)
    if model in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) and not narrow and not premultiplied:
        return samples

    unit = np.atleast_3d(samples / np.float32(2**bits - 1) if narrow else convert(samples, "f4"))
    colours = {PHOTOMETRIC.RGB: 3, PHOTOMETRIC.SEPARATED: 4}.get(model, 1)
    colour, alpha = unit[..., :colours], unit[..., colours:]
    if premultiplied:
        colour = np.divide(colour, alpha, out=np.zeros_like(colour), where=alpha > 0)
    if model == PHOTOMETRIC.MINISWHITE:
        colour = 1 - colour
    elif model == PHOTOMETRIC.SEPARATED:
        colour = (1 - colour[..., :3]) * (1 - colour[..., 3:])
    pixels = convert(np.concatenate([colour, alpha], axis=2), dtype)
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels


def _encode(file: IO[bytes], kind: str, pixels: np.ndarray, profile: bytes | None) -> None:
    import imageio.v3 as iio

    colour = pixels.shape[2:] >= (3,)
    # A grey profile on RGB samples, or the reverse, makes a file invalid. WebP has no grey.
    if profile and profile[16:20] != (b"RGB " if colour or kind == "WEBP" else b"GRAY"):
        profile = None
    if kind == "PNG":
        file.write(_png_bytes(pixels, profile))
    elif kind == "TIFF":
        iio.imwrite(
            file,
            pixels,
            plugin="tifffile",
            photometric="rgb" if colour else "minisblack",
            planarconfig="contig" if pixels.ndim == 3 else None,
            extrasamples=["unassalpha"] if has_alpha(pixels) else None,
            iccprofile=profile,
            metadata=None,
        )
    else:
        options: Any = _PILLOW_OPTIONS[kind] | ({"icc_profile": profile} if profile else {})
        iio.imwrite(file, pixels, plugin="pillow", extension=f".{kind.lower()}", **options)


def _png_bytes(pixels: np.ndarray, profile: bytes | None) -> bytes:
    import imagecodecs
    from PIL import PngImagePlugin

    encoded = bytes(imagecodecs.png_encode(pixels))
    if profile is None:
        return encoded
    chunk = io.BytesIO()
    PngImagePlugin.putchunk(chunk, b"iCCP", b"ICC profile\0\0" + zlib.compress(profile))
    header = 33  # The signature and the IHDR chunk, whose sizes are fixed.
    return encoded[:header] + chunk.getvalue() + encoded[header:]

import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps

from pyhalgrad.files import images
from pyhalgrad.files.images import image_files, imread, imwrite

SHARED = Path(__file__).parents[2] / "shared" / "images"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/images is not here")
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def noise(shape, dtype=np.uint8):
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        return rng.normal(size=shape).astype(dtype)
    return rng.integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def unit(pixels):
    return pixels if pixels.dtype.kind == "f" else pixels / np.iinfo(pixels.dtype).max


def ramps():
    y, x = np.mgrid[:40, :56]
    return np.stack([4 * x, 6 * y, 255 - 2 * x - 2 * y], axis=2).astype(np.uint8)


def decode_png(path):
    """A non-interlaced PNG as (H, W, C) in [0, 1], straight from the specification."""
    data, chunks, at = path.read_bytes(), {}, 8
    while at < len(data):
        length, name = struct.unpack_from(">I4s", data, at)
        chunks[name] = chunks.get(name, b"") + data[at + 8 : at + 8 + length]
        at += 12 + length
    width, height, depth, model = struct.unpack_from(">IIBB", chunks[b"IHDR"])
    channels = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[model]
    step = max(1, depth * channels // 8)
    lines = np.frombuffer(zlib.decompress(chunks[b"IDAT"]), np.uint8).reshape(height, -1)
    raw = np.pad(lines[:, 1:].astype(int), ((1, 0), (step, 0)))
    for y, x in np.ndindex(lines[:, 1:].shape):
        left, up, corner = raw[y + 1, x], raw[y, x + step], raw[y, x]
        paeth = min((left, up, corner), key=lambda v: abs(left + up - corner - v))
        guess = (0, left, up, (left + up) // 2, paeth)[lines[y, 0]]
        raw[y + 1, x + step] = (raw[y + 1, x + step] + guess) % 256
    bits = np.unpackbits(raw[1:, step:].astype(np.uint8), axis=1)[:, : width * channels * depth]
    samples = bits.reshape(height, width, channels, depth) @ (1 << np.arange(depth)[::-1])
    if model == 3:
        palette = np.frombuffer(chunks[b"PLTE"], np.uint8).reshape(-1, 3)
        if b"tRNS" in chunks:
            alpha = np.frombuffer(chunks[b"tRNS"].ljust(len(palette), b"\xff"), np.uint8)
            palette = np.column_stack([palette, alpha])
        return palette[samples[..., 0]] / 255
    pixels = samples / (2**depth - 1)
    if b"tRNS" in chunks:
        opaque = (samples != np.frombuffer(chunks[b"tRNS"], ">u2")).any(axis=2)
        return np.dstack([pixels, opaque])
    return pixels


@needs_shared
def test_pngsuite_reads_as_the_specification_says(capfd):
    paths = image_files(SHARED / "pngsuite")
    assert len(paths) == 37
    for path in paths:
        # Each interlaced file holds the same picture as its plain twin.
        expected = decode_png(path.with_name(path.name.replace("basi", "basn")))
        image = imread(path)
        assert image.dtype == np.float32
        assert image.shape[2:] != (1,)
        np.testing.assert_allclose(np.atleast_3d(image), expected, atol=1e-7, err_msg=path.name)
    assert capfd.readouterr().err == ""


@needs_shared
def test_a_camera_jpeg_comes_upright():
    upright, turned = (imread(SHARED / "orientation" / f"Landscape_{n}.jpg") for n in (1, 6))
    assert upright.shape == turned.shape
    assert np.abs(upright - turned).mean() < 0.02


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_matches_pillow(tmp_path, suffix, orientation):
    path, exif = tmp_path / f"a{suffix}", Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(ramps()).save(path, exif=exif, lossless=True)
    tagged = Image.fromarray(ramps())
    tagged.getexif()[0x0112] = orientation
    image = imread(path)
    assert image.flags.c_contiguous
    np.testing.assert_allclose(image, np.asarray(ImageOps.exif_transpose(tagged)) / 255, atol=0.06)


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("progressive.jpg", "RGB", {"progressive": True, "quality": 98}),
        ("cmyk.jpg", "CMYK", {"quality": 98}),
        ("cmyk.tif", "CMYK", {}),
        ("lzw.tif", "RGB", {"compression": "tiff_lzw"}),
        ("jpeg.tif", "YCbCr", {"compression": "jpeg", "quality": 98}),
        ("palette.tif", "P", {}),
        ("palette.bmp", "P", {}),
        ("fax.tif", "1", {"compression": "group4"}),
        ("lossy.webp", "RGB", {"quality": 98}),
        ("really a png.JPG", "RGB", {"format": "PNG"}),
        ("Été à Kraków 写真.PNG", "RGB", {}),
    ],
)
def test_files_as_editors_save_them(tmp_path, name, mode, options):
    saved = Image.fromarray(ramps()).convert(mode)
    saved.save(tmp_path / name, **options)
    expected = np.asarray(saved.convert("L" if mode == "1" else "RGB")) / 255
    tolerance = 0.04 if "quality" in options else 1e-7
    np.testing.assert_allclose(imread(tmp_path / name), expected, atol=tolerance)


RGB16, GREY12 = noise((5, 7, 3), np.uint16), noise((5, 8), np.uint16) >> 4
ALPHA = np.linspace(0.25, 1, 35, dtype=np.float32).reshape(5, 7, 1)


@pytest.mark.parametrize(
    ("samples", "options", "expected"),
    [
        (RGB16, {"byteorder": ">"}, unit(RGB16)),
        (RGB16, {"bigtiff": True, "tile": (16, 16), "compression": "zlib"}, unit(RGB16)),
        (RGB16.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": 2}, unit(RGB16)),
        (RGB16[..., 0], {"photometric": "miniswhite"}, 1 - unit(RGB16[..., 0])),
        (GREY12, {"bitspersample": 12}, GREY12 / 4095),
        (np.float16([[-2, 0.5, 9]]), {}, [[-2, 0.5, 9]]),
        (
            np.dstack([unit(RGB16) * ALPHA, ALPHA]),
            {"photometric": "rgb", "extrasamples": ["assocalpha"]},
            np.dstack([unit(RGB16), ALPHA]),
        ),
    ],
)
def test_tiff_layouts(tmp_path, samples, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", samples, **options)
    np.testing.assert_allclose(imread(tmp_path / "a.tif"), expected, atol=2e-5)


def test_a_tiff_may_have_a_thumbnail_but_not_be_a_stack(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, ramps())
    tifffile.imwrite(path, ramps()[::4, ::4], append=True)
    assert imread(path).shape == ramps().shape
    tifffile.imwrite(path, noise((6, 8, 8)))
    with pytest.raises(ValueError, match="stack"):
        imread(path)


@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (3, 4, 2), (4, 3, 3), (3, 3, 4), (1, 1, 3)])
@pytest.mark.parametrize(
    ("suffix", "dtype"),
    [(".png", "u1"), (".PNG", "u2"), (".tif", "u1"), (".tiff", "u2"), (".TIF", "f4")],
)
def test_lossless_formats_round_trip(tmp_path, shape, suffix, dtype):
    path, pixels = tmp_path / f"a{suffix}", noise(shape, dtype)
    imwrite(path, pixels)
    np.testing.assert_array_equal(images.read_stored(path).pixels, pixels, strict=True)
    imwrite(path, imread(path), dtype=dtype)
    np.testing.assert_array_equal(images.read_stored(path).pixels, pixels, strict=True)


def test_webp_is_lossless_even_under_zero_alpha(tmp_path):
    pixels = noise((6, 5, 4))
    pixels[:3, :, 3] = 0
    imwrite(tmp_path / "a.webp", pixels)
    np.testing.assert_array_equal(Image.open(tmp_path / "a.webp"), pixels)


@pytest.mark.parametrize("dtype", ["<f2", ">f4", "<f8"])
def test_floats_are_clipped_and_rounded(tmp_path, dtype):
    imwrite(tmp_path / "a.png", np.array([[-np.inf, -1, 0.25, 0.999, 7]], dtype)[:, ::-1])
    np.testing.assert_array_equal(Image.open(tmp_path / "a.png"), [[255, 255, 64, 0, 0]])


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp"])
def test_a_colour_profile_is_kept(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    imwrite(path, ramps(), profile=SRGB)
    assert Image.open(path).info["icc_profile"] == images.read_stored(path).profile == SRGB
    np.testing.assert_allclose(imread(path), ramps() / 255, atol=0.02)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.png", {}),
        ("a.jpg", {}),
        ("a.jpeg", {"progressive": True}),
        ("a.webp", {}),
        ("a.tif", {}),
        ("a.tiff", {"compression": "tiff_lzw"}),
    ],
)
def test_a_truncated_file_is_refused_in_one_line(tmp_path, capfd, name, options):
    path = tmp_path / name
    Image.fromarray(noise((40, 56, 3))).save(path, **options)
    whole = path.read_bytes()
    for size in (3, 9, 30, 200, len(whole) // 2, len(whole) * 9 // 10):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=rf"\Acannot read .*{name}: .*(?i:truncated).*\Z"):
            imread(path)
    assert capfd.readouterr().err == ""


def claim_size(path, side):
    """Write a small image whose header says that it is `side` by `side`."""
    imwrite(path, ramps())
    data = bytearray(path.read_bytes())
    if path.suffix == ".png":
        data[16:24] = struct.pack(">II", side, side)
        data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    elif path.suffix == ".jpg":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, side, side)
    else:
        with tifffile.TiffFile(path) as tiff:
            for tag in ("ImageWidth", "ImageLength"):
                struct.pack_into("<I", data, tiff.pages[0].tags[tag].valueoffset, side)
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif"])
def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path, name):
    claim_size(tmp_path / name, 30000)
    with pytest.raises(ValueError, match="30000x30000 is past the limit of 500 megapixels"):
        imread(tmp_path / name)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp"])
def test_pillows_lower_limit_neither_applies_nor_changes(tmp_path, monkeypatch, name):
    imwrite(tmp_path / name, ramps())
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert imread(tmp_path / name).shape == ramps().shape
    assert Image.MAX_IMAGE_PIXELS == 10


@pytest.mark.parametrize(
    ("name", "image", "message"),
    [
        ("a.xyz", np.zeros((2, 2)), "suffix must be one of"),
        ("a.jpg", np.zeros((2, 2, 4)), "JPEG has no alpha"),
        ("a.png", np.zeros((3, 8, 8)), "1 to 4 channels"),
        ("a.png", np.zeros((0, 8)), "'image' must be"),
        ("a.png", np.zeros((2, 2), np.int64), "not int64"),
        ("a.png", np.full((2, 2), np.nan), "NaN"),
        ("a.webp", np.zeros((1, 20000)), "a.webp"),
        ("a.jpg", np.zeros((1, 70000)), "a.jpg"),
    ],
)
def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(tmp_path, name, image, message):
    (tmp_path / name).write_text("old")
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        imwrite(tmp_path / name, image)
    assert os.listdir(tmp_path) == [name]
    assert (tmp_path / name).read_text() == "old"


def test_other_files_are_not_misread(tmp_path):
    for content in (b"", b"<html>", b"P5 1 1 65535 ab"):
        (tmp_path / "a.png").write_bytes(content)
        with pytest.raises(ValueError, match="not a PNG, JPEG, TIFF"):
            imread(tmp_path / "a.png")
    tifffile.imwrite(tmp_path / "a.dng", ramps(), subfiletype=1)
    with pytest.raises(ValueError, match="camera raw"):
        imread(tmp_path / "a.dng")


def test_missing_paths_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nothing\.png"):
        imread(tmp_path / "nothing.png")
    with pytest.raises(FileNotFoundError, match=r"nowhere/a\.png"):
        imwrite(tmp_path / "nowhere" / "a.png", ramps())


def test_image_files_lists_only_images_in_order(tmp_path):
    for name in ("b.JPG", "a é.tif", "c.webp", "._b.JPG", "Thumbs.db", "notes.txt"):
        (tmp_path / name).touch()
    (tmp_path / "folder.png").mkdir()
    assert [path.name for path in image_files(tmp_path)] == ["a é.tif", "b.JPG", "c.webp"]

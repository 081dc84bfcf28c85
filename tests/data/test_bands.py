"""Files of more than 8 bits, more than three bands or more than one page."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import convnetlab as cnl

COLOURS = np.random.default_rng(0).integers(0, 256, (6, 8, 3))
TEN_BITS = np.round(COLOURS * 1023 / 255).astype(np.uint16)


def read(path):
    return cnl.read_image(path).permute(1, 2, 0).numpy().astype(int)


def with_band(values, band):
    return np.dstack([values, np.broadcast_to(band, values.shape[:2])]).astype(values.dtype)


def write_tiff(values, *, colour=True, extra=(), planar=False, deflate=False, order="<"):
    """Write (H, W, bands) to a.tif, in forms that Pillow does not write."""
    height, width, bands = values.shape
    values = values.astype(values.dtype.newbyteorder(order))
    strips = [plane.tobytes() for plane in (np.moveaxis(values, 2, 0) if planar else [values])]
    strips = [zlib.compress(strip) if deflate else strip for strip in strips]
    lengths = [len(strip) for strip in strips]
    tags = {
        256: [width],
        257: [height],
        258: [8 * values.itemsize] * bands,
        259: [8 if deflate else 1],
        262: [2 if colour else 1],
        273: 8 + np.cumsum([0, *lengths[:-1]]),
        277: [bands],
        279: lengths,
        284: [1 + planar],
        **({338: extra} if extra else {}),
        339: [3 if values.dtype.kind == "f" else 1] * bands,
    }
    body, entries = b"".join(strips), b""
    for tag, numbers in tags.items():
        packed = struct.pack(f"{order}{len(numbers)}H", *numbers)
        if len(packed) > 4:
            body, packed = body + packed, struct.pack(f"{order}I", 8 + len(body))
        entries += struct.pack(f"{order}HHI4s", tag, 3, len(numbers), packed)
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    Path("a.tif").write_bytes(
        start + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)
    )


def write_png(values):
    """Write 16-bit (H, W, 2 to 4) to a.png."""
    height, width, bands = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("kind", [np.uint8, np.uint16])
@pytest.mark.parametrize(
    ("bands", "colour", "extra"),
    [(5, False, [0] * 4), (2, False, [0]), (4, True, [0]), (4, True, [2]), (4, True, [])],
)
def test_bands_that_would_be_lost_are_refused(bands, colour, extra, kind, planar):
    values = np.random.default_rng(0).integers(1, 255, (6, 8, bands)).astype(kind)
    write_tiff(values, colour=colour, extra=extra, planar=planar)
    with pytest.raises(cnl.InputError, match=f"it has {bands} bands"):
        read("a.tif")


@pytest.mark.parametrize("extra", [0, 2])
def test_a_fourth_band_that_holds_nothing_is_no_loss(extra):
    write_tiff(with_band(COLOURS.astype(np.uint8), 255), extra=[extra])
    assert (read("a.tif") == COLOURS).all()


def test_a_cut_out_tiff_is_transparent():
    write_tiff(with_band(COLOURS.astype(np.uint8), [0, 0, 99, 255, 255, 255, 255, 255]), extra=[2])
    assert (read("a.tif")[:, :2] == 255).all()
    assert (read("a.tif")[:, 3:] == COLOURS[:, 3:]).all()


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_later_pages_are_refused_but_previews_are_not(compression):
    page = Image.fromarray(COLOURS.astype(np.uint8))
    page.save("a.tif", save_all=True, append_images=[page.rotate(180)] * 4, compression=compression)
    with pytest.raises(cnl.InputError, match="it has 5 pages"):
        read("a.tif")
    page.save("a.tif", save_all=True, append_images=[page.reduce(2)], compression=compression)
    assert (read("a.tif") == COLOURS).all()


def test_floating_point_colour_is_refused_with_its_cause():
    write_tiff(COLOURS.astype(np.float32))
    with pytest.raises(cnl.InputError, match="32-bit floating-point colour"):
        read("a.tif")


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("form", [{}, {"planar": True}, {"deflate": True}])
@pytest.mark.parametrize("opaque", [None, 1023, 65535])
def test_ten_bit_colour_in_a_tiff_is_scaled(form, order, opaque):
    values = with_band(TEN_BITS, opaque) if opaque else TEN_BITS
    write_tiff(values, extra=[2] if opaque else [], order=order, **form)
    assert (read("a.tif") == COLOURS).all()


def test_compressed_planes_are_read_unless_too_few_levels_would_be_left():
    write_tiff(COLOURS.astype(np.uint16) * 257, planar=True, deflate=True)
    assert (read("a.tif") == COLOURS).all()
    write_tiff(TEN_BITS, planar=True, deflate=True)
    with pytest.raises(cnl.InputError, match="low bits"):
        read("a.tif")


@pytest.mark.parametrize("bands", [1, 3])
def test_ten_bit_values_with_transparency_are_scaled(bands):
    write_png(with_band(TEN_BITS[..., :bands], [0, *[65535] * 7]))
    assert (read("a.png")[:, 0] == 255).all()
    assert (read("a.png")[:, 1:] == COLOURS[:, 1:, :bands]).all()


def test_ten_bit_colour_in_a_ppm_is_scaled():
    Path("a.ppm").write_bytes(b"P6 8 6 65535\n" + TEN_BITS.astype(">u2").tobytes())
    assert (read("a.ppm") == COLOURS).all()


def test_a_run_of_the_first_release_reads_such_files_as_it_learned_them():
    model = cnl.load(next((Path(__file__).parents[1] / "stored/v1").glob("*/run.json")).parent)
    page = Image.fromarray(COLOURS.astype(np.uint8))
    page.save("plain.png")
    page.save("pages.tif", save_all=True, append_images=[page.rotate(180)])
    write_tiff(with_band(COLOURS.astype(np.uint16) * 256, 9), extra=[0])
    plain, *others = (cnl.predict(model, name)[0] for name in ("plain.png", "pages.tif", "a.tif"))
    assert [other["confidence"] for other in others] == [plain["confidence"]] * 2
    assert model.format == model.format.model_copy(update={"whole_files": True})


def test_a_new_run_refuses_such_files(stored_run):
    write_tiff(with_band(COLOURS.astype(np.uint8), 9), extra=[0])
    with pytest.raises(cnl.InputError, match="4 bands"):
        cnl.predict(stored_run, "a.tif")

"""Image files give their stored values, and results keep theirs, or an error names the cause."""

import contextlib
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from astropy.io import fits
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms, ImageOps
from test_cli import ROOT, cli  # noqa: F401

import schedconv as sc
from schedconv.cli.images import encode_photo, read_photo

DEEP = np.random.default_rng(0).integers(0, 65536, (6, 7, 5), np.uint16)
COLOUR, GREY, BYTES = DEEP[:, :, :3].copy(), DEEP[:, :, 0].copy(), (DEEP[:, :, :3] >> 8).astype(np.uint8)
STACK = np.moveaxis(DEEP, 2, 0).copy()
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.fixture
def copy(cli):  # noqa: F811
    """Runs a kernel that changes nothing, unless `value` says how, on an input of these axes."""

    def copy(source, shape="H W", dtype="int64", to="out.npy", value="{}", code=0):
        lengths = shape.split()
        index = ", ".join(f"a{n}" for n in range(len(lengths)))
        Path("same.conv").write_text(
            f'N, Z, C, H, W = sizes("N Z C H W")\nimage = Input("image", ({", ".join(lengths)}), "{dtype}")\n'
            f"{index} = axes({', '.join(f'a{n}={length}' for n, length in enumerate(lengths))})\n"
            f'f = Func("f")\nf[{index}] = {value.format(f"image[{index}]")}\n'
        )
        cli("run", "same.conv", f"image={source}", "-o", to, "--device", "simulator", code=code)
        copy.err = cli.err
        return np.load(to) if to == "out.npy" and not code else None

    return copy


def png(depth, colour_type, width, rows, **chunks):
    header = struct.pack(">IIBBBBB", width, len(rows), depth, colour_type, 0, 0, 0)
    chunks = {"IHDR": header, **chunks, "IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)), "IEND": b""}
    named = [name.encode() + data for name, data in chunks.items()]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in named)
    Path("in.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return "in.png"


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize(("order", "compression"), [("<", None), (">", "zlib"), (">", "lzw")])
def test_a_tiff_of_any_type_goes_in_and_out_exactly(copy, dtype, order, compression):
    whole = np.dtype(dtype).kind != "f"
    want = (GREY.astype("i8") * 65537 - 2**31).astype(dtype) if whole else (GREY / 7 - 999).astype(dtype)
    tifffile.imwrite("in.tif", want, byteorder=order, compression=compression)
    assert_array_equal(copy("in.tif", dtype="int64" if whole else "float64"), want)
    copy("in.tif", dtype="int64" if whole else "float64", to="out.tif")
    assert_array_equal(tifffile.imread("out.tif"), want)


@pytest.mark.parametrize("bands", [2, 3, 4, 5])
@pytest.mark.parametrize("planar", ["contig", "separate"])
def test_a_tiffs_bands_are_all_kept(copy, bands, planar):
    want = DEEP[:, :, :bands]
    stored = want if planar == "contig" else STACK[:bands]
    tifffile.imwrite("in.tif", stored, photometric="minisblack", planarconfig=planar, tile=(16, 16), bigtiff=True)
    assert_array_equal(copy("in.tif", f"H W {bands}"), want)
    assert_array_equal(copy("in.tif", "C H W"), STACK[:bands])
    copy("in.tif", dtype="float32", to="out.tif")
    assert_array_equal(tifffile.imread("out.tif"), want, strict=True)


def test_a_band_beside_rgb_is_no_alpha(copy):
    tifffile.imwrite("in.tif", DEEP[:, :, :4], photometric="rgb", extrasamples=["unspecified"])
    assert_array_equal(copy("in.tif"), DEEP[:, :, :4])
    assert_array_equal(copy("in.tif", "H W 3"), COLOUR)
    copy("in.tif", to="out.png")
    assert_array_equal(imagecodecs.imread("out.png"), COLOUR)
    assert "red, green and blue of the result's 4 bands" in copy.err


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_comes_upright(copy, orientation):
    def upright(pixels):
        image = Image.fromarray(pixels)
        image.getexif()[274] = orientation
        return np.asarray(ImageOps.exif_transpose(image))

    tags, (exif := Image.Exif())[274] = [(274, "H", 1, orientation, True)], orientation
    tifffile.imwrite("deep.tif", GREY, extratags=tags)
    Image.fromarray(GREY).save("deep.png", exif=exif)
    for name in ("deep.tif", "deep.png"):
        assert_array_equal(copy(name), upright(GREY), name)
    Image.fromarray(GREY > 30000).save("fax.tif", compression="group4", tiffinfo={274: orientation})
    assert_array_equal(copy("fax.tif"), upright(GREY > 30000))


@pytest.mark.parametrize("bits", [1, 4, 8, 12, 16])
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
def test_a_tiff_of_any_depth_has_black_at_zero(copy, bits, photometric):
    stored, white = GREY >> 16 - bits, 2**bits - 1
    rows = np.unpackbits(stored.astype(">u2")[:, :, None].view("u1"), axis=2)[:, :, -bits:].reshape(6, -1)
    packed = np.packbits(rows, axis=1).tobytes()
    tags = {
        256: 7,
        257: 6,
        258: bits,
        259: 1,
        262: int(photometric == "minisblack"),
        273: 110,
        278: 6,
        279: len(packed),
    }
    entries = b"".join(struct.pack(">HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    Path("in.tif").write_bytes(b"MM\0*\0\0\0\x08\0\x08" + entries + bytes(4) + packed)
    want = stored if photometric == "minisblack" else white - stored
    assert_array_equal(copy("in.tif"), want)
    assert_array_equal(copy("in.tif", dtype="float64"), want / white)


@pytest.mark.parametrize("step", [1, 256, 257, None])
def test_a_tiffs_palette_keeps_its_depth(copy, step):
    palette = np.random.default_rng(1).integers(0, 256 if step else 65536, (3, 256), np.uint16)
    tifffile.imwrite("in.tif", BYTES[:, :, 0], photometric="palette", colormap=palette * (step or 1))
    assert_array_equal(copy("in.tif"), palette.T[BYTES[:, :, 0]])


@pytest.mark.parametrize(("mode", "compression"), [("CMYK", None), ("YCbCr", None), ("YCbCr", "jpeg"), ("RGB", "jpeg")])
def test_a_tiff_in_another_colour_space_becomes_rgb(copy, mode, compression):
    image = Image.new("RGB", (16, 16), (200, 90, 30)).convert(mode)
    image.save("in.tif", compression=compression or "tiff_lzw")
    assert_allclose(copy("in.tif"), np.full((16, 16, 3), (200, 90, 30)), atol=2)


def test_black_ink_darkens_sixteen_bit_cmyk(copy):
    tifffile.imwrite("in.tif", np.full((2, 2, 4), (0, 65535, 13107, 13107), "u2"), photometric="separated")
    assert copy("in.tif")[0, 0].tolist() == [52428, 0, 41942]


def write_stack(way):
    if way == "pages":
        for page in STACK:
            tifffile.imwrite("in.tif", page, append=True)
    elif way == "with a thumbnail":
        tifffile.imwrite("in.tif", BYTES[:2, :2], subfiletype=1, metadata=None)
        tifffile.imwrite("in.tif", STACK, append=True, metadata=None, compression="zlib")
    else:
        options = {way: True, "metadata": {"axes": "ZYX"}} if way != "array" else {}
        tifffile.imwrite("in.tif", STACK, **options)


@pytest.mark.parametrize("way", ["pages", "with a thumbnail", "imagej", "ome", "array"])
def test_a_stack_goes_in_whole_or_page_by_page(copy, way):
    write_stack(way)
    for shape in ("Z H W", "H W", "C H W", "1 H W", "N 1 H W", "1 1 Z H W"):
        assert_array_equal(copy("in.tif", shape).squeeze(), STACK, shape)
        copy("in.tif", shape, "float32", "out.tif")
        assert_array_equal(tifffile.imread("out.tif"), STACK, shape, strict=True)
    copy("in.tif", "Z H W", to="out.png", code=2)
    assert "it holds one image, and the result has 5" in copy.err


def test_a_stack_has_channels_too(copy):
    tifffile.imwrite("in.tif", want := np.stack([STACK[:2], STACK[2:4], STACK[3:]]), imagej=True)  # Z, C, Y, X
    assert_array_equal(copy("in.tif", "N C H W"), want)
    assert_array_equal(copy("in.tif", "C Z H W"), want.swapaxes(0, 1))
    for shape in ("H W", "Z H W", "H W C", "Z H W 2"):
        assert_array_equal(copy("in.tif", shape), np.moveaxis(want, 1, 3), shape)


def test_an_array_that_was_saved_as_a_tiff_keeps_its_axes(copy):
    tifffile.imwrite("pages.tif", DEEP)
    assert_array_equal(copy("pages.tif", "H W C"), DEEP)
    tifffile.imwrite("planes.tif", STACK[:3], photometric="rgb", planarconfig="separate")
    assert_array_equal(copy("planes.tif", "Z H W"), STACK[:3])


def test_a_mask_serves_every_page_and_unlike_stacks_are_refused(cli):  # noqa: F811
    Path("two.conv").write_text(
        'H, W = sizes("H W")\na, b = Input("a", (H, W), "int32"), Input("b", (H, W), "int32")\n'
        'y, x = axes(y=H, x=W)\nf = Func("f")\nf[y, x] = a[y, x] - b[y, x]'
    )
    for name, array in {"five.tif": STACK, "two.tif": STACK[:2], "one.tif": GREY}.items():
        tifffile.imwrite(name, array)
    cli("run", "two.conv", "a=five.tif", "b=one.tif", "-o", "out.npy")
    assert_array_equal(np.load("out.npy"), STACK.astype(int) - GREY)
    cli("run", "two.conv", "a=five.tif", "b=two.tif", "-o", "out.npy", code=2)
    assert "do not pair up" in cli.err


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_an_animation_keeps_its_frames(copy, suffix):
    want = np.stack([BYTES, BYTES[::-1], BYTES[:, ::-1]])
    first, *rest = map(Image.fromarray, want)
    first.save(f"in.{suffix}", save_all=True, append_images=rest, duration=[40, 50, 60], lossless=True)
    copy(f"in.{suffix}", to=f"out.{suffix}")
    assert_array_equal(copy(f"out.{suffix}"), want)
    with Image.open(f"out.{suffix}") as image:
        image.seek(2)
        image.load()
        assert image.info["duration"] == 60


@pytest.mark.parametrize("suffix", ["png", "tif", "jp2", "pam"])
@pytest.mark.parametrize("bands", [1, 2, 3, 4])
def test_sixteen_bits_and_alpha_go_in_and_out(copy, suffix, bands):
    want = DEEP[:, :, :bands]
    source = png(16, {1: 0, 2: 4, 3: 2, 4: 6}[bands], 7, [row.astype(">u2").tobytes() for row in want])
    copy(source, dtype="float32", to=f"out.{suffix}")
    assert not copy.err
    assert_array_equal(copy(f"out.{suffix}", f"H W {bands}"), want)
    if suffix != "pam":
        assert_array_equal(imagecodecs.imread(f"out.{suffix}"), want.squeeze())


def test_the_profile_is_passed_on(copy):
    tifffile.imwrite("in.tif", COLOUR, photometric="rgb", iccprofile=PROFILE)
    copy("in.tif", to="out.png")
    copy("out.png", to="out.tif")
    with tifffile.TiffFile("out.tif") as file:
        assert file.pages[0].iccprofile == PROFILE


def test_premultiplied_alpha_stays_so_only_in_a_tiff(copy):
    tifffile.imwrite("in.tif", np.full((2, 2, 4), (10, 20, 51, 51), "u1"), photometric="rgb", extrasamples=[1])
    copy("in.tif", to="out.tif")
    assert copy("out.tif", "H W 4")[0, 0].tolist() == [10, 20, 51, 51]
    copy("out.tif", to="out.png")
    assert Image.open("out.png").getpixel((0, 0)) == (50, 100, 255, 51)


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "chunks", "want"),
    [
        (1, 0, b"\x40", {"tRNS": b"\0\1"}, [[0, 1], [1, 0]]),
        (2, 0, b"\x60", {"tRNS": b"\0\2"}, [[1, 3], [2, 0]]),
        (8, 0, b"\5\6", {"tRNS": b"\0\6"}, [[5, 255], [6, 0]]),
        (16, 0, b"\1\2\1\3", {"tRNS": b"\1\3"}, [[258, 65535], [259, 0]]),
        (8, 2, b"\1\2\3\1\2\4", {"tRNS": b"\0\1\0\2\0\4"}, [[1, 2, 3, 255], [1, 2, 4, 0]]),
        (16, 2, b"\1\0" * 5 + b"\1\1", {"tRNS": b"\1\0" * 3}, [[256, 256, 256, 0], [256, 256, 257, 65535]]),
        (4, 3, b"\x01", {"PLTE": b"\1\2\3\4\5\6", "tRNS": b"\x80"}, [[1, 2, 3, 128], [4, 5, 6, 255]]),
    ],
)
def test_a_transparency_key_becomes_alpha(copy, depth, colour_type, row, chunks, want):
    assert copy(png(depth, colour_type, 2, [row], **chunks), f"H W {len(want[0])}").tolist() == [want]


@pytest.mark.parametrize(("suffix", "bits", "level"), [("jp2", 12, 0), ("jp2", 16, 0), ("avif", 10, 100)])
def test_other_deep_formats(copy, suffix, bits, level):
    if f".{suffix}" not in Image.registered_extensions():
        pytest.skip("this Pillow has no such format")
    imagecodecs.imwrite(f"in.{suffix}", want := COLOUR >> 16 - bits, level=level, bitspersample=bits)
    assert_array_equal(copy(f"in.{suffix}", dtype="float64"), want / (2**bits - 1))


@pytest.mark.parametrize("white", [1, 100, 255, 1023, 65535])
@pytest.mark.parametrize("magic", ["P2", "P3", "P5", "P6"])
def test_netpbm_with_any_maximum(copy, white, magic):
    want = (GREY if magic in ("P2", "P5") else COLOUR).astype(int) % (white + 1)
    raw = want.astype(">u2" if white > 255 else "u1").tobytes()
    body = raw if magic > "P3" else " ".join(map(str, want.flat)).encode()
    Path("in.pnm").write_bytes(f"{magic}\n# one\n\n  # two\n7 6# three\n{white}\n".encode() + body)
    assert_array_equal(copy("in.pnm"), want)
    copy("in.pnm", dtype="float32", to="out.pnm")
    assert Path("out.pnm").read_bytes().endswith(f"7 6 {white}\n".encode() + raw)
    copy("in.pnm", to="out.png")
    assert_allclose(imagecodecs.imread("out.png"), want / white * (65535 if white > 255 else 255), atol=0.501)


def test_netpbms_bits_floats_and_stacks(copy):
    Path("in.pbm").write_bytes(b"P1 3 1 1 0 1")
    copy("in.pbm", to="out.pbm")
    assert copy("in.pbm").tolist() == [[0, 1, 0]] and Path("out.pbm").read_bytes() == b"P4 3 1\n\xa0"
    Path("in.pfm").write_bytes(b"Pf\n1 2\n1.0\n" + struct.pack(">2f", -1.5, 300))
    copy("in.pfm", dtype="float32", to="out.pfm")
    assert copy("out.pfm", dtype="float32").tolist() == [[300], [-1.5]]
    Path("in.pgm").write_bytes(b"P5 2 1 255\n\n#P5 2 1 255\n\3\4")
    assert copy("in.pgm", "Z H W").tolist() == [[[10, 35]], [[3, 4]]]


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f4", "f8"])
def test_fits_of_any_type_goes_in_and_out_exactly(copy, dtype):
    fits.writeto("in.fits", want := (STACK.astype("i8") * 65537 - 2**31).astype(dtype))
    assert_array_equal(copy("in.fits", "Z H W"), want[:, ::-1])
    copy("in.fits", "Z H W", to="out.fits")
    assert_array_equal(fits.getdata("out.fits"), want)


def test_fits_with_a_scale_blanks_or_an_extension(copy):
    unit = fits.PrimaryHDU(np.int16([[1, 2, -9]]))
    unit.header.update(BZERO=2**24, BSCALE=0.5, BLANK=-9)
    unit.writeto("scaled.fits")
    assert_array_equal(copy("scaled.fits", dtype="float64"), [[2**24 + 0.5, 2**24 + 1, np.nan]])
    fits.HDUList([fits.PrimaryHDU(), fits.CompImageHDU(GREY)]).writeto("packed.fits")
    assert_array_equal(copy("packed.fits"), GREY[::-1])


def test_a_fits_cube_of_three_planes_can_be_colour(copy):
    fits.writeto("in.fits", STACK[:3, ::-1])
    copy("in.fits", "3 H W", to="out.png")
    assert_array_equal(imagecodecs.imread("out.png"), COLOUR)


def test_a_result_has_the_bits_that_its_type_or_its_input_has(copy):
    Image.fromarray(BYTES).save("bytes.png")
    copy("bytes.png", dtype="uint8", value='cast(cast({}, "int32") * 200, "uint16")', to="out.png")
    assert_array_equal(imagecodecs.imread("out.png"), BYTES.astype("u2") * 200)
    np.save("deep.npy", GREY)
    tifffile.imwrite("signed.tif", (GREY >> 1).astype("i2"))
    for name, want in (("deep.npy", GREY), ("signed.tif", GREY >> 1)):
        copy(name, dtype="uint16" if name == "deep.npy" else "float32", value='cast({}, "float32")', to="out.png")
        assert_array_equal(imagecodecs.imread("out.png"), want, strict=True)
    np.save("floats.npy", GREY / 7)
    copy("floats.npy", dtype="float64", to="out.tif")
    assert_array_equal(tifffile.imread("out.tif"), GREY / 7)
    copy("deep.npy", dtype="uint16", to="out.bmp")
    assert "BMP holds 8 bits of the result's 16" in copy.err
    assert_array_equal(Image.open("out.bmp"), np.rint(GREY / 257))


@pytest.mark.parametrize(("white", "dtype", "top"), [(1, "uint8", 200), (100, "int32", 200), (1023, "uint16", 60000)])
def test_whole_numbers_made_from_fractions_are_not_held_to_the_files_white(copy, white, dtype, top):
    Path("in.pgm").write_text(f"P2 2 1 {white} 0 {white}")
    copy("in.pgm", dtype="float32", value=f'cast({{}} * {top - 50} + 50, "{dtype}")', to="out.png")
    assert imagecodecs.imread("out.png").tolist() == [[50, top]] and not copy.err


@pytest.mark.parametrize("name", ["imagej.tif", "array.tif", "plain.tif", "in.png", "in.pgm", "in.fits"])
def test_a_file_that_is_cut_short_is_refused(copy, name):
    elements = np.tile(STACK, (1, 9, 9))
    options = {"imagej.tif": {"imagej": True}, "array.tif": {}, "plain.tif": {"metadata": None, "compression": "lzw"}}
    if name in options:
        tifffile.imwrite(name, elements, **options[name])
    else:
        np.save("in.npy", elements[0])
        copy("in.npy", dtype="uint16", to=name)
    data = Path(name).read_bytes()
    for part in (0.01, 0.3, 0.6):
        Path(name).write_bytes(data[: int(len(data) * part)])
        copy(name, code=2)
        assert copy.err.startswith(f"error: cannot read {name} as an image: ") and copy.err.count("\n") == 1


def test_no_cut_makes_a_stack_lose_pages(tmp_path):
    tifffile.imwrite(path := tmp_path / "in.tif", STACK, compression="zlib")
    data = path.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with contextlib.suppress(sc.ArgumentError):
            assert_array_equal(read_photo(path).pixels[..., 0], STACK, strict=True)


def test_a_page_that_kept_its_stacks_description_is_no_cut_stack(copy):
    Image.fromarray(GREY).save("page.tif", description="ImageJ=1.54f\nimages=50\nslices=50\n")
    assert_array_equal(copy("page.tif"), GREY)
    tifffile.imwrite("cut.tif", np.zeros((9, 512, 512), "u2"), imagej=True, truncate=True)  # as past 4 GB
    Path("cut.tif").write_bytes(Path("cut.tif").read_bytes()[:3_000_000])
    copy("cut.tif", code=2)
    assert "cut short" in copy.err


def test_what_cannot_be_read_exactly_is_refused_with_the_cause(copy):
    for page in (GREY, GREY[:5]):
        tifffile.imwrite("unlike.tif", page, append=True)
    tifffile.imwrite("complex.tif", GREY.astype("c8"))
    Image.fromarray(BYTES).save("deep.sgi", bpc=2)
    Path("over.pgm").write_bytes(b"P5 1 1 100\n\xff")
    Path("huge.pgm").write_bytes(b"P5 99999 99999 255\n\0")
    fits.PrimaryHDU().writeto("empty.fits")
    causes = {
        "unlike.tif": "pages of 6x7x1 uint16 up to 65535 and of 5x7x1",
        "complex.tif": "complex numbers",
        "deep.sgi": "16 bits",
        "over.pgm": "the sample 255, and its header gives the maximum 100",
        "huge.pgm": "9,999,800,001 samples",
        png(8, 0, 2**31 - 1, [b""] * 3): "6,442,450,941 samples",
        "empty.fits": "only headers and tables",
    }
    for name, cause in causes.items():
        copy(name, code=2)
        assert cause in copy.err


def test_an_everyday_photograph_needs_no_heavy_reader(tmp_path):
    for name in ("in.png", "in.jpg"):
        Image.fromarray(BYTES).save(tmp_path / name)
    program = f"""
import sys; sys.path[:0] = [{str(ROOT)!r}, {str(ROOT / "examples")!r}]
sys.modules.update(dict.fromkeys(["imagecodecs", "astropy", "netpbmfile", "chardet"]))
from pathlib import Path
import photos
from schedconv.cli.images import encode_photo, read_photo
for name in ("in.png", "in.jpg"):
    encode_photo(read_photo(Path(name)).pixels, 255, 255, Path("out.png"), None)
    photos.save(photos.load(Path(name)), Path("out.png"))"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_a_lesson_keeps_sixteen_bits(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(photos := __import__("photos"), "_whites", [255])
    tifffile.imwrite(tmp_path / "in.tif", COLOUR, photometric="rgb", byteorder=">", compression="zlib")
    photos.save(photos.load(tmp_path / "in.tif"), tmp_path / "out.png")
    assert_array_equal(imagecodecs.imread(tmp_path / "out.png"), COLOUR)


def test_an_icon_is_never_scaled(tmp_path):
    (path := tmp_path / "a.ico").write_bytes(encode_photo(BYTES, 255, 255, path, None))
    assert_array_equal(read_photo(path).pixels, BYTES)
    for name, cause in (("a.ico", "up to 256x256"), ("a.icns", "1024x1024")):
        with pytest.raises(sc.ArgumentError, match=f"holds {cause} pixels, and the result has 7x300"):
            encode_photo(BYTES.repeat(50, 0), 255, 255, Path(name), None)

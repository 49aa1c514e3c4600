"""Small JPEG, PNG and WebP files of every kind that the decoders take, for images.py."""

import io
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

WIDTH, HEIGHT = 21, 13
XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="8"/></x:xmpmeta>'
ADAM7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]


def pattern(width: int, height: int, channels: int = 3) -> Any:
    """Ramps with hard edges. tests/media/pictures.hpp draws the same."""
    y, x, c = np.indices((height, width, channels))
    return ((x * (3 + c) + y * (7 - 2 * c) + (x // 5 + y // 3 + c) % 3 * 90) % 256).astype(np.uint8)


def saved(image: Any, kind: str, **options: Any) -> bytes:
    out = io.BytesIO()
    image.save(out, kind, **options)
    return out.getvalue()


def exif(orientation: int) -> bytes:
    """Odd ones are little-endian."""
    order, mark = ("<", b"II") if orientation % 2 else (">", b"MM")
    entries = struct.pack(f"{order}HHII", 0x100, 4, 1, 9) + struct.pack(f"{order}HHIHH", 0x112, 3, 1, orientation, 0)
    return b"Exif\0\0" + mark + struct.pack(f"{order}HIH", 42, 8, 2) + entries + bytes(4)


def chunk(kind: bytes, content: bytes) -> bytes:
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def raw_png(samples: Any, colour_type: int, interlaced: bool = False, before: bytes = b"", after: bytes = b"") -> bytes:
    """For what Pillow reads but does not write."""
    passes = [samples[y::down, x::across] for x, y, across, down in ADAM7] if interlaced else [samples]
    rows = b"".join(b"\0" + row.astype(f">u{samples.itemsize}").tobytes() for part in passes for row in part)
    header = struct.pack(">IIBBBBB", WIDTH, HEIGHT, 8 * samples.itemsize, colour_type, 0, 0, interlaced)
    parts = [chunk(b"IHDR", header), before, chunk(b"IDAT", zlib.compress(rows)), after, chunk(b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


def jpeg_files(rgb: Any) -> Iterator[tuple[str, bytes]]:
    yield "baseline", saved(rgb, "JPEG", optimize=True)
    yield "444", saved(rgb, "JPEG", optimize=True, subsampling=0)
    yield "422", saved(rgb, "JPEG", optimize=True, subsampling=1)
    yield "rgb", saved(rgb, "JPEG", optimize=True, keep_rgb=True)
    yield "restarts", saved(rgb, "JPEG", optimize=True, restart_marker_blocks=1)
    yield "progressive", saved(rgb, "JPEG", progressive=True)
    yield "grey", saved(rgb.convert("L"), "JPEG", optimize=True)
    cmyk = saved(Image.frombytes("CMYK", rgb.size, pattern(WIDTH, HEIGHT, 4).tobytes()), "JPEG", optimize=True)
    yield "cmyk", cmyk
    transform = cmyk.index(b"Adobe") + 11
    yield "ycck", cmyk[:transform] + b"\2" + cmyk[transform + 1 :]
    yield "wide-turned", saved(Image.fromarray(pattern(40, 20)), "JPEG", optimize=True, exif=exif(6))
    yield "xmp", saved(rgb, "JPEG", optimize=True, xmp=XMP)
    yield "xmp-and-exif", saved(rgb, "JPEG", optimize=True, xmp=XMP, exif=exif(1))
    for orientation in range(1, 9):
        yield f"orientation-{orientation}", saved(rgb, "JPEG", optimize=True, exif=exif(orientation))


def png_files(rgb: Any, rgba: Any) -> Iterator[tuple[str, bytes]]:
    for mode in ("RGB", "RGBA", "L", "LA", "1"):
        yield mode.lower(), saved(rgba.convert(mode), "PNG")
    yield "palette", saved(rgb.quantize(40), "PNG")
    yield "palette-2-bit", saved(rgb.quantize(4), "PNG", bits=2)
    yield "palette-trns", saved(rgb.quantize(16), "PNG", transparency=bytes(range(0, 250, 25)))
    yield "rgb-trns", saved(rgb, "PNG", transparency=rgb.getpixel((2, 2)))
    yield "grey-trns", saved(rgb.convert("L"), "PNG", transparency=rgb.convert("L").getpixel((2, 2)))
    deep = pattern(WIDTH, HEIGHT, 4).astype(np.uint16) * 256 + pattern(WIDTH, HEIGHT, 4)[::-1]
    for name, colour_type, channels in (("grey", 0, 1), ("la", 4, 2), ("rgb", 2, 3), ("rgba", 6, 4)):
        yield f"{name}-16-bit", raw_png(deep[..., :channels], colour_type)
    yield "interlaced", raw_png(np.array(rgba), 6, interlaced=True)
    yield "gamma", raw_png(np.array(rgb), 2, before=chunk(b"gAMA", struct.pack(">I", 100_000)))
    yield "late-exif", raw_png(np.array(rgb), 2, after=chunk(b"eXIf", exif(6)[6:]))
    yield "animated", saved(rgb, "PNG", save_all=True, append_images=[rgb.rotate(180)])
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", XMP.decode())
    yield "xmp", saved(rgb, "PNG", pnginfo=text)
    for orientation in range(1, 9):
        yield f"orientation-{orientation}", saved(rgb, "PNG", exif=exif(orientation))


def webp_files(rgb: Any, rgba: Any) -> Iterator[tuple[str, bytes]]:
    inset = Image.new("RGBA", rgb.size)
    inset.paste(rgb.crop((0, 0, 9, 5)), (6, 4))
    for name, lossless in (("lossy", False), ("lossless", True)):
        yield name, saved(rgb, "WEBP", lossless=lossless)
        yield f"{name}-alpha", saved(rgba, "WEBP", lossless=lossless)
        yield f"{name}-animated", saved(inset, "WEBP", lossless=lossless, save_all=True, append_images=[rgba])
    yield "xmp", saved(rgb, "WEBP", xmp=XMP)
    for orientation in range(1, 9):
        yield f"orientation-{orientation}", saved(rgb, "WEBP", exif=exif(orientation))


def image_files() -> dict[str, bytes]:
    rgb, rgba = Image.fromarray(pattern(WIDTH, HEIGHT)), Image.fromarray(pattern(WIDTH, HEIGHT, 4))
    kinds = {"jpg": jpeg_files(rgb), "png": png_files(rgb, rgba), "webp": webp_files(rgb, rgba)}
    return {f"{name}.{suffix}": content for suffix, files in kinds.items() for name, content in files}

"""raws.py OUTPUT_DIRECTORY WIDTH: writes three synthetic raw photographs as DNG files."""

import random
import struct
import sys
from pathlib import Path

WIDTH = int(sys.argv[2])
HEIGHT = WIDTH * 2 // 3
WHITE_LEVEL = 4095

# TIFF's types, and how `struct` packs their values. A rational takes two values.
BYTE, ASCII, SHORT, LONG, RATIONAL, SIGNED_RATIONAL = 1, 2, 3, 4, 5, 10
FORMATS = {BYTE: "B", ASCII: "B", SHORT: "H", LONG: "I", RATIONAL: "I", SIGNED_RATIONAL: "i"}
HEADER_BYTES = 8

Tag = tuple[int, int, list[int]]


def generate_mosaic(seed: int) -> bytes:
    """Ramps under a chequerboard with noise, and some clipped highlights."""
    noise = random.Random(seed)
    tile_size = 40 + 30 * seed
    values = [
        min(
            WHITE_LEVEL,
            (x + y * (1 + x % 2)) * (1 + (x // tile_size + y // tile_size) % 2) + noise.getrandbits(7),
        )
        for y in range(HEIGHT)
        for x in range(WIDTH)
    ]
    return struct.pack(f"<{len(values)}H", *values)


def build_tags(pixel_bytes: int) -> list[Tag]:
    identity = [n for i in range(9) for n in (int(i % 4 == 0), 1)]
    return [
        (254, LONG, [0]),  # NewSubfileType: the main image
        (256, LONG, [WIDTH]),
        (257, LONG, [HEIGHT]),
        (258, SHORT, [16]),  # BitsPerSample
        (259, SHORT, [1]),  # Compression: none
        (262, SHORT, [32803]),  # PhotometricInterpretation: a colour filter array
        (271, ASCII, list(b"Synthetic\0")),  # Make
        (272, ASCII, list(b"Ramps\0")),  # Model
        (273, LONG, [HEADER_BYTES]),  # StripOffsets
        (277, SHORT, [1]),  # SamplesPerPixel
        (278, LONG, [HEIGHT]),  # RowsPerStrip
        (279, LONG, [pixel_bytes]),  # StripByteCounts
        (33421, SHORT, [2, 2]),  # CFARepeatPatternDim
        (33422, BYTE, [0, 1, 1, 2]),  # CFAPattern: RGGB
        (50706, BYTE, [1, 4, 0, 0]),  # DNGVersion
        (50708, ASCII, list(b"Synthetic Ramps\0")),  # UniqueCameraModel
        (50717, LONG, [WHITE_LEVEL]),  # WhiteLevel
        (50721, SIGNED_RATIONAL, identity),  # ColorMatrix1
        (50728, RATIONAL, [1, 2, 1, 1, 2, 3]),  # AsShotNeutral
        (50778, SHORT, [21]),  # CalibrationIlluminant1: D65
    ]


def encode_dng(pixels: bytes) -> bytes:
    """The header, the pixels, the values too long for their entries, and the directory."""
    body, entries = pixels, []
    for tag, kind, values in build_tags(len(pixels)):
        data = struct.pack(f"<{len(values)}{FORMATS[kind]}", *values)
        count = len(values) // 2 if kind in (RATIONAL, SIGNED_RATIONAL) else len(values)
        if len(data) > 4:
            offset = HEADER_BYTES + len(body)
            body += data + bytes(len(data) % 2)
            data = struct.pack("<I", offset)
        entries.append(struct.pack("<HHI4s", tag, kind, count, data))
    header = struct.pack("<2sHI", b"II", 42, HEADER_BYTES + len(body))
    return header + body + struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)


def main() -> None:
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True, exist_ok=True)
    for seed in range(3):
        (output_directory / f"{seed}.dng").write_bytes(encode_dng(generate_mosaic(seed)))


if __name__ == "__main__":
    main()

"""Runs frames through an OpenCV pipeline on OpenCL, and prints a digest of each stage."""

import hashlib
import sys

import cv2
import numpy as np


def compute_stages(frame: cv2.UMat) -> dict[str, cv2.UMat]:
    gray = cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY)
    blurred = cv2.GaussianBlur(gray, (5, 5), 1.5)
    edges = cv2.convertScaleAbs(cv2.Sobel(blurred, cv2.CV_16S, 1, 0))
    _, mask = cv2.threshold(edges, 40, 255, cv2.THRESH_BINARY)
    corner = cv2.UMat(blurred, (10, 210), (30, 330))
    enlarged = cv2.resize(corner, (777, 555))
    return {"gray": gray, "blurred": blurred, "edges": edges, "mask": mask, "enlarged": enlarged}


def main() -> None:
    if not cv2.ocl.useOpenCL():
        sys.exit("OpenCV found no OpenCL device")
    random = np.random.default_rng(1)
    for height, width in [(1080, 1920), (481, 643), (1080, 1920)]:
        frame = cv2.UMat(random.integers(0, 256, (height, width, 3), dtype=np.uint8))
        for name, image in compute_stages(frame).items():
            digest = hashlib.sha256(image.get().tobytes()).hexdigest()
            print(f"{width}x{height} {name} sha256 {digest}")


if __name__ == "__main__":
    main()

"""OpenCV: enlarges, blurs and finds the edges of RGB images 800 to 2,200 pixels wide."""

import cv2
import numpy as np


def run() -> float:
    random = np.random.default_rng(1)
    edge_pixels = 0
    for width in random.permutation(np.linspace(800, 2200, 12, dtype=int)):
        height = width * 3 // 4
        # Enlarged noise has smooth regions and edges between them, as a photograph does.
        patches = random.integers(0, 256, (height // 16, width // 16, 3), np.uint8)
        image = cv2.resize(patches, (width, height))
        enlarged = cv2.resize(image, None, fx=1.5, fy=1.5)
        blurred = cv2.GaussianBlur(enlarged, (5, 5), 0)
        edge_pixels += cv2.countNonZero(cv2.Canny(blurred, 20, 40))
    return float(edge_pixels)

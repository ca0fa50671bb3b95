"""A PyTorch network behind real JPEG compression. PyTorch has no gradient for it."""

import io

import numpy as np
import pytorch_module
import torch
from PIL import Image


def compress(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "JPEG", quality=75)
    return np.asarray(Image.open(file))


class BehindJpeg(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        pixels = (x.detach() * 255).round().byte().numpy()[:, 0]
        compressed = np.stack([compress(image) for image in pixels])
        return self.network(torch.tensor(compressed)[:, None] / 255)


def build():
    return BehindJpeg(pytorch_module.build())

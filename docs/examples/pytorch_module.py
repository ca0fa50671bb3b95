"""A PyTorch module from NCHW images in [0, 1] to logits. Gradients pass through it."""

import torch

import jaxdef


def build():
    # Load your own state dict here. These weights score each class by its mean image.
    train = jaxdef.load_data("sample").train
    pixels = torch.tensor(train.images).flatten(1)
    means = torch.stack([pixels[train.labels == label].mean(0) for label in range(10)])
    head = torch.nn.Linear(28 * 28, 10)
    head.load_state_dict({"weight": 2 * means, "bias": -(means**2).sum(1)})
    return torch.nn.Sequential(torch.nn.Flatten(), head)

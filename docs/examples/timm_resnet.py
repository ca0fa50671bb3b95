"""An ImageNet network from timm, for 224×224 images. It normalises inside itself."""

import timm
import torch
from torchvision.transforms import Normalize


def build():
    network = timm.create_model("resnet18.a1_in1k", pretrained=True)
    scaling = network.pretrained_cfg
    return torch.nn.Sequential(Normalize(scaling["mean"], scaling["std"]), network)

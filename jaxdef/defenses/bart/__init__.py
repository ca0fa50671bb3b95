"""BaRT, the Barrage of Random Transforms (Raff et al., CVPR 2019).

Inside this package an image is (channels, height, width), so that rows are contiguous. Each
transform is a deterministic function, beside a `random_*` sampler that draws its parameters.
"""

from jaxdef.defenses.bart.barrage import Barrage

__all__ = ["Barrage"]

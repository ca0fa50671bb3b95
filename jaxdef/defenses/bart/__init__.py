"""BaRT, the Barrage of Random Transforms (Raff et al., CVPR 2019), in pure JAX.

`barrage` chooses and runs each image's transforms, from the ten `groups`. Inside this package an
image is (channels, height, width), so that rows are contiguous. Each transform is a deterministic
function, beside a `random_*` sampler that draws its parameters from a `Dice`.

The tests compare the transforms with Pillow (JPEG), SciPy (Fourier) and scikit-image (most others).
Where one differs by more than rounding error, its docstring says how.
"""

from jaxdef.defenses.bart.barrage import Barrage

__all__ = ["Barrage"]

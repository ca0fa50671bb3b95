"""The wavelet transform that SID's dual classifier sees."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdef.core.defense import Transform

# The low-pass analysis filter of Daubechies' least asymmetric wavelet with 17 vanishing moments.
_SYM17 = np.array([
    4.297343327e-06, 2.780126694e-06, -6.293702598e-05, -1.350638340e-05, 4.759963803e-04,
    -1.386423027e-04, -2.741675976e-03, 8.567700702e-04, 1.048236693e-02, -4.819212803e-03,
    -3.329138349e-02, 1.790395221e-02, 1.047546148e-01, 1.727117821e-02, -1.185669326e-01,
    1.423983504e-01, 6.507166292e-01, 6.814889953e-01, 1.805395846e-01, -1.550760053e-01,
    -8.607087472e-02, 1.615880873e-02, -7.261634751e-03, -1.803889724e-02, 9.952982524e-03,
    1.239698837e-02, -1.905407690e-03, -3.932325280e-03, 5.840042869e-05, 7.198270642e-04,
    2.520793314e-05, -7.607124406e-05, -2.452716343e-06, 3.791253194e-06,
])  # fmt: skip


def _analysis(size: int) -> np.ndarray:
    """The low-pass and high-pass matrices for an axis, with shape (2, outputs, size).

    Each mirrors the edges, filters, and keeps every second sample.
    """
    taps = len(_SYM17)
    filters = np.stack([_SYM17, _SYM17[::-1] * (-1) ** np.arange(1, taps + 1)])
    padded = np.pad(np.eye(size), ((taps - 1, taps - 1), (0, 0)), "symmetric")
    windows = np.lib.stride_tricks.sliding_window_view(padded, taps, axis=0)[1::2]
    return np.einsum("ost,ft->fos", windows, filters[:, ::-1]).astype(np.float32)


class Wavelet(Transform, saved_as="sym17"):
    """One level of sym17. Each channel gives four: the approximation, then three details."""

    def __call__(self, key: Array, images: Array) -> Array:
        rows, columns = _analysis(images.shape[1]), _analysis(images.shape[2])
        bands = jnp.einsum("aih,bjw,nhwc->nijcba", rows, columns, images)
        return bands.reshape(*bands.shape[:3], -1)

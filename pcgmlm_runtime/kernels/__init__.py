"""An encoder's operations on a CPU, forward and backward, as Numba functions on float32 matrices with a row per token.

Each of `products`, `attention`, `norms`, `activations`, `dropout` and `loss` holds one operation. They are written with
the SIMD vectors of `vectors` and `tiles`, and divide their work with `threads`. `checks` compiles and verifies them.

A kernel writes into arrays that its caller supplies, and raises a `ValueError` if their shapes do not fit. An optional
array is left out by passing `ABSENT`. No result depends on the number of threads.
"""

import numpy as np

ABSENT = np.empty((0, 0), np.float32)

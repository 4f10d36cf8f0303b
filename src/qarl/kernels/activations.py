"""The activations of a gated MLP. Each is `x * sigmoid(z)`, and they differ only in how `z` follows from `x`.

For SiLU, `z = x`. GELU's tanh form is `x * (1 + tanh(u)) / 2` with `u = sqrt(2 / pi) * (x + 0.044715 * x**3)`. That
equals `x * sigmoid(2 * u)`, so `z = x * (GELU_LINEAR + GELU_CUBIC * x**2)`.
"""

import math
from typing import Literal

ActivationName = Literal["silu", "gelu_tanh"]

GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = GELU_LINEAR * 0.044715

"""Ready algorithms, written in the language. Each takes Inputs or Funcs and returns a Func, so any can feed another.

`then` is applied to each result inside the same Func. `name` is what a schedule's `on` knows the Func by.
"""

from .filters import convolve, correlate, separable
from .layers import conv_layer, elementwise, fully_connected, relu
from .normalise import local_response_norm, softmax
from .pooling import average_pool, global_average_pool, max_pool, max_pool_with_indices
from .recursive import iir
from .resampling import resize, sample
from .statistics import cumsum, histogram
from .transposed import conv_transpose

__all__ = [
    "average_pool", "conv_layer", "conv_transpose", "convolve", "correlate", "cumsum", "elementwise", "fully_connected",
    "global_average_pool", "histogram", "iir", "local_response_norm", "max_pool", "max_pool_with_indices", "relu",
    "resize", "sample", "separable", "softmax",
]  # fmt: skip

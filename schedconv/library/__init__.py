"""Ready algorithms, written in the language. Each takes Inputs or Funcs and returns a Func, so any can feed another.

`then` is applied to each result inside the same Func. `name` is what a schedule's `on` knows the Func by.
"""

from .filters import convolve, correlate, separable
from .fourier import fft, ifft, irfft, rfft
from .layers import conv_layer, elementwise, fully_connected, relu
from .normalise import local_response_norm, softmax
from .overlap_save import fft_convolve
from .pooling import average_pool, global_average_pool, max_pool, max_pool_with_indices
from .recursive import iir
from .resampling import resize, sample
from .statistics import cumsum, histogram
from .transposed import conv_transpose

__all__ = [
    "average_pool", "conv_layer", "conv_transpose", "convolve", "correlate", "cumsum", "elementwise", "fft",
    "fft_convolve", "fully_connected", "global_average_pool", "histogram", "ifft", "iir", "irfft",
    "local_response_norm", "max_pool", "max_pool_with_indices", "relu", "resize", "rfft", "sample", "separable",
    "softmax",
]  # fmt: skip

"""`convolve2d` and `correlate2d`, with the arguments, results and exception types of `scipy.signal`.

The inputs may be arrays of NumPy, CuPy or PyTorch, and the result is of the first one's kind.
"""

from .frontends.kernel_cache import watch
from .frontends.scipy.signal import convolve2d, correlate2d

__all__ = ["convolve2d", "correlate2d", "watch"]

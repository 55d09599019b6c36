"""Layers with the signatures of `torch.nn.functional`, on PyTorch's, CuPy's or NumPy's arrays."""

from .frontends.kernel_cache import watch
from .frontends.torch.convolutions import (
    Conv2d,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from .frontends.torch.norms import batch_norm, group_norm, instance_norm, layer_norm
from .frontends.torch.pools import avg_pool1d, avg_pool2d, avg_pool3d, max_pool1d, max_pool2d, max_pool3d
from .frontends.torch.rows import linear, local_response_norm, softmax

__all__ = [
    "Conv2d", "avg_pool1d", "avg_pool2d", "avg_pool3d", "batch_norm", "conv1d", "conv2d", "conv3d", "conv_transpose1d",
    "conv_transpose2d", "conv_transpose3d", "group_norm", "instance_norm", "layer_norm", "linear",
    "local_response_norm", "max_pool1d", "max_pool2d", "max_pool3d", "softmax", "watch",
]  # fmt: skip

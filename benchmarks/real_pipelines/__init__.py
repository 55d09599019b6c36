"""Real pipelines, written as a newcomer would write them and with no schedule, each beside the same in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

import schedconv as sc
from schedconv.lang.algorithm.pipeline import pipeline_of

from . import audio, photography, physics, quality, vision
from .common import Shapes

Outputs = sc.Func | tuple[sc.Func, ...]


@dataclass(frozen=True)
class RealPipeline:
    """An algorithm, its twin in PyTorch, the shapes to run them at, and how closely they must agree."""

    build: Callable[[Shapes], Outputs]  # those with open sizes ignore the shapes
    in_torch: Callable[..., Tensor | tuple[Tensor, ...]]  # takes the inputs by name
    shapes: Shapes
    small: Shapes
    tolerance: float = 1e-5  # relative to each output's largest magnitude
    may_differ: float = 0.0  # the share of elements that may miss it, where rounding can tip a threshold


def make_inputs(outputs: Outputs, shapes: Shapes, seed: int = 0) -> dict[str, np.ndarray]:
    """Noisy waves between 0.1 and 0.9, or that part of an integer's range. Rows of `...weights` add up to 1."""
    rng, arrays = np.random.default_rng(seed), {}
    dtypes = {buffer.name: buffer.dtype for buffer in pipeline_of(outputs).inputs}
    for name, shape in shapes.items():
        values = rng.random(shape, np.float32)
        if name.endswith("weights"):
            values /= values.sum(-1, keepdims=True)
        else:
            # In pure noise no two patches are alike, and a filter that keeps edges would change nothing.
            values = 0.4 + 0.2 * values
            for position in np.ix_(*map(np.arange, shape)):
                values += 0.3 / len(shape) * np.sin(rng.uniform(0.05, 0.3) * position + rng.uniform(0, 2 * np.pi))
        dtype = dtypes[name]
        arrays[name] = (values * np.iinfo(dtype).max if dtype.kind in "iu" else values).astype(dtype)
    return arrays


def _each(names: str, *shape: int) -> Shapes:
    return dict.fromkeys(names.split(), shape)


_ONE_LEVEL = 0.008  # of an 8-bit picture whose brightest value is at least 125
_PHASES = _each("weights", audio.UP, audio.PHASE_TAPS)
_CASCADE = {name: (taps,) for name, taps in audio.CASCADE_TAPS.items()}

PIPELINES: dict[str, RealPipeline] = {
    "non-local means": RealPipeline(
        photography.non_local_means,
        photography.non_local_means_in_torch,
        _each("image", 3, 1536, 2560),
        _each("image", 3, 13, 19),
    ),
    "pyramid interpolation": RealPipeline(
        photography.pyramid_interpolation,
        photography.pyramid_interpolation_in_torch,
        _each("image", 4, 1536, 2560),
        _each("image", 4, 37, 133),
        tolerance=1e-4,
    ),
    "stencil chain": RealPipeline(
        photography.stencil_chain,
        photography.stencil_chain_in_torch,
        _each("image", 2560, 4096),
        _each("image", 21, 37),
    ),
    "unsharp mask": RealPipeline(
        photography.unsharp_mask,
        photography.unsharp_mask_in_torch,
        _each("image", 2160, 3840, 3),
        _each("image", 13, 19, 3),
    ),
    "camera pipe": RealPipeline(
        photography.camera_pipe,
        photography.camera_pipe_in_torch,
        _each("raw", 4000, 6000) | _each("colour_weights", 3, 3),
        _each("raw", 19, 27) | _each("colour_weights", 3, 3),
        tolerance=_ONE_LEVEL,
    ),
    "bilateral filter": RealPipeline(
        photography.bilateral_filter,
        photography.bilateral_filter_in_torch,
        _each("image", 3000, 4000, 3),
        _each("image", 13, 19, 3),
        tolerance=_ONE_LEVEL,
    ),
    "guided filter": RealPipeline(
        photography.guided_filter,
        photography.guided_filter_in_torch,
        _each("guide source", 2160, 3840),
        _each("guide source", 21, 37),
        tolerance=1e-4,
    ),
    "Laplacian blend": RealPipeline(
        photography.laplacian_blend,
        photography.laplacian_blend_in_torch,
        _each("left right", 3, 2048, 2048) | _each("mask", 1, 2048, 2048),
        _each("left right", 3, 35, 43) | _each("mask", 1, 35, 43),
    ),
    "Harris": RealPipeline(
        vision.harris, vision.harris_in_torch, _each("image", 2560, 4096), _each("image", 21, 37), tolerance=1e-4
    ),
    "Canny": RealPipeline(
        vision.canny, vision.canny_in_torch, _each("image", 3456, 5184), _each("image", 21, 37), may_differ=1e-4
    ),
    "Lucas-Kanade": RealPipeline(
        vision.lucas_kanade,
        vision.lucas_kanade_in_torch,
        _each("before after", 2160, 3840),
        _each("before after", 21, 37),
        tolerance=1e-4,
    ),
    "difference of Gaussians": RealPipeline(
        vision.difference_of_gaussians,
        vision.difference_of_gaussians_in_torch,
        _each("image", 3000, 4000),
        _each("image", 21, 37),
        tolerance=2e-4,
    ),
    "top-hat": RealPipeline(
        vision.top_hat, vision.top_hat_in_torch, _each("image", 4096, 4096), _each("image", 21, 37), tolerance=0
    ),
    "block matching": RealPipeline(
        vision.block_matching,
        vision.block_matching_in_torch,
        _each("left right", 1080, 1920),
        _each("left right", 13, 75),
        tolerance=0,
    ),
    "SSIM": RealPipeline(
        quality.ssim,
        quality.ssim_in_torch,
        _each("first second", 3, 2160, 3840) | _each("weights", 11),
        _each("first second", 3, 21, 37) | _each("weights", 11),
        tolerance=1e-3,
    ),
    "Gray-Scott": RealPipeline(
        physics.gray_scott, physics.gray_scott_in_torch, _each("u v", 4096, 4096), _each("u v", 21, 37)
    ),
    "wave step": RealPipeline(
        physics.wave_step,
        physics.wave_step_in_torch,
        _each("now before speed", 300, 300, 300),
        _each("now before speed", 9, 11, 13),
    ),
    "Perona-Malik": RealPipeline(
        physics.perona_malik,
        physics.perona_malik_in_torch,
        _each("image", 3000, 4000),
        _each("image", 21, 37),
        tolerance=1e-4,
    ),
    "polyphase resampling": RealPipeline(
        audio.polyphase_resampling,
        audio.polyphase_resampling_in_torch,
        _each("audio", 4, 120 * 44100) | _PHASES,
        _each("audio", 3, 401) | _PHASES,
    ),
    "decimating cascade": RealPipeline(
        audio.decimating_cascade,
        audio.decimating_cascade_in_torch,
        _each("audio", 8, 10 * 384000) | _CASCADE,
        _each("audio", 3, 401) | _CASCADE,
    ),
}

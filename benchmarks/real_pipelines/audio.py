"""Pipelines that change the sample rate of audio."""

import torch
import torch.nn.functional as F
from torch import Tensor

import schedconv as sc

from .common import Shapes

UP, DOWN, PHASE_TAPS = 160, 147, 24  # from 44.1 kHz to 48 kHz
CASCADE_TAPS = {"first_weights": 11, "second_weights": 19, "third_weights": 63}


def polyphase_resampling(shapes: Shapes) -> sc.Func:
    C, N = sc.sizes("C N")
    audio = sc.border(sc.Input("audio", (C, N), "float32"), "constant")
    weights = sc.Input("weights", (UP, PHASE_TAPS), "float32")
    c, n, k = sc.axes(c=C, n=N * UP // DOWN, k=PHASE_TAPS)
    resampled = sc.Func("resampled")
    resampled[c, n] = sc.sum(weights[n * DOWN % UP, k] * audio[c, n * DOWN // UP + k - PHASE_TAPS // 2], k)
    return resampled


def polyphase_resampling_in_torch(audio: Tensor, weights: Tensor) -> Tensor:
    # A strided conv1d, as in torchaudio, would pad each phase to 170 taps. Indexing compiles to the 24 that count.
    position = torch.arange(audio.shape[1] * UP // DOWN, device=audio.device) * DOWN
    padded, start, phase = F.pad(audio, (PHASE_TAPS // 2,) * 2), position // UP, position % UP
    return sum(weights[phase, k] * padded[:, start + k] for k in range(PHASE_TAPS))


def decimating_cascade(shapes: Shapes) -> sc.Func:
    """Three filters that each halve the rate. The last is the sharpest, since it runs at the lowest."""
    C, N = sc.sizes("C N")
    signal = sc.Input("audio", (C, N), "float32")
    for number, (name, taps) in enumerate(CASCADE_TAPS.items()):
        weights, source = sc.Input(name, (taps,), "float32"), sc.border(signal, "constant")
        c, n, k = sc.axes(c=C, n=(signal.shape[1] + 1) // 2, k=taps)
        signal = sc.Func(f"halved{number}")
        signal[c, n] = sc.sum(weights[k] * source[c, 2 * n + k - taps // 2], k)
    return signal


def decimating_cascade_in_torch(
    audio: Tensor, first_weights: Tensor, second_weights: Tensor, third_weights: Tensor
) -> Tensor:
    signal = audio[:, None]
    for weights in (first_weights, second_weights, third_weights):
        signal = F.conv1d(signal, weights[None, None], stride=2, padding=len(weights) // 2)
    return signal[:, 0]

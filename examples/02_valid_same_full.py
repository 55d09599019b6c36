"""Lesson 2: valid, same and full convolution.

They are one formula. Only the output's extent and where it starts differ, and those are index arithmetic.
"""

import numpy as np

import schedconv as sc

N, K = sc.sizes("N K")
signal = sc.Input("signal", (N,), "float32")
taps = sc.Input("taps", (K,), "float32")


def convolution(source: sc.Tensor, length: sc.Expr, start: sc.Expr | int) -> sc.Func:
    i, k = sc.axes(i=length, k=K)
    result = sc.Func("result")
    result[i] = sc.sum(source[i + start - k] * taps[k], k)
    return result


padded = sc.border(signal, "constant")
MODES = {
    "valid": convolution(signal, N - K + 1, K - 1),  # the filter stays on the signal, so no border is needed
    "same": convolution(padded, N, (K - 1) // 2),  # its centre stays on the signal
    "full": convolution(padded, N + K - 1, 0),  # any part of it does
}

data = {"signal": np.float32([1, 2, 3, 4, 5, 6]), "taps": np.float32([1, 10, 100])}
for mode, func in MODES.items():
    result = sc.compile(func)(**data)
    np.testing.assert_array_equal(result, np.convolve(data["signal"], data["taps"], mode))
    print(f"{mode:6}{result}")

# Leave the border out where it is needed, and the error names the read.
try:
    sc.compile(convolution(signal, N + K - 1, 0))(**data)
except sc.Error as error:
    print("full, with no border:", error)

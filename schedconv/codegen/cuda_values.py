"""Prints CUDA's types, conversions and functions, noting the helpers that they call."""

from collections.abc import Sequence

import numpy as np

from ..ir.expr import Access, Buffer, Const, DType, Expr, Op
from ..ir.index import Index, Symbol
from ..ir.ops import BFLOAT16, complex_type, is_exp2, is_float
from ..ir.program import BLOCK_INDEX, GRID_SIZE, THREAD_INDEX
from .expressions import PREFIX, STRUCTS, TYPES, WHOLE, ExprPrinter, Text
from .helpers import HELPERS

_VECTORS = {"float32": "float", "float64": "double", "int8": "char", "int16": "short", "int32": "int"}
_VECTORS |= {"uint8": "uchar", "uint16": "ushort", "uint32": "uint"}
_REINTERPRET = {"float32": "__float_as_int", "int32": "__int_as_float"}
_REINTERPRET |= {"float64": "__double_as_longlong", "int64": "__longlong_as_double"}


class CudaValues(ExprPrinter):
    def __init__(self, wide: bool) -> None:
        super().__init__(wide)
        self.helpers: set[str] = set()
        self.unrolled: set[Symbol] = set()  # those that CUDA's compiler will know as constants
        self.matrices: set[Buffer] = set()  # the tensor cores' functions take these by their shapes

    def use(self, helper: str) -> str:
        self.helpers.add(helper)
        for needed in (HELPERS.keys() & HELPERS[helper].needs) - self.helpers:
            self.use(needed)
        return helper

    def ctype(self, dtype: DType) -> str:
        if dtype.kind == "c":
            return self.use(dtype.name)
        return self.use(STRUCTS[dtype.name]) if dtype.name in STRUCTS else TYPES[dtype.name]

    def vector_type(self, dtype: DType, elements: int) -> str:
        if dtype.name in _VECTORS and elements <= 4:
            return f"{_VECTORS[dtype.name]}{elements}"
        return f"{self.use('Vector')}<{self.ctype(dtype)}, {elements}>"

    def symbol(self, symbol: Symbol) -> str:
        return symbol.name if symbol in (THREAD_INDEX, GRID_SIZE, *BLOCK_INDEX) else self.names[symbol]

    def axes(self, buffer: Buffer) -> list[int]:
        return list(range(len(buffer.shape))) if buffer in self.matrices else super().axes(buffer)

    def element(self, access: Access) -> str:
        swizzle, text = access.buffer.swizzle, self.unswizzled(access)
        return f"{self.use('swizzled')}<{swizzle}>({self.names[access.buffer]}, {text})" if swizzle else text

    def unswizzled(self, access: Access) -> str:
        return super().element(access)

    def _subscript(self, position: Index, buffer: Buffer) -> str:
        """An index in brackets, made unsigned where it moves over registers.

        NVRTC 13.0 takes a signed `a[18 - 6 * i]` to lie at 18 or above, and moves the stores below that past it.
        """
        moves = buffer.space == "registers" and not position.symbols <= self.unrolled
        return f"unsigned({self.index(position)})" if moves else self.index(position)

    def _call(self, function: str, *operands: Expr) -> Text:
        function = self.use(function) if function in HELPERS else function
        return f"{function}({', '.join(map(self.value, operands))})", WHOLE

    def _cast(self, operand: Expr, dtype: DType) -> Text:
        source, single = operand.dtype, np.dtype("float32")
        if dtype.name in STRUCTS and source.name in ("float32", "float64"):
            return self._call(f"{'double_' * (source != single)}to_{STRUCTS[dtype.name]}", operand)
        if dtype == BFLOAT16 and source.itemsize >= 4:  # an integer that a float would round once already
            return self._call("long_to_bfloat16" if source.itemsize == 8 else "double_to_bfloat16", operand)
        if source.name in STRUCTS and dtype == single:
            self.use("bfloat16_to_float" if source == BFLOAT16 else "to_float")
            return f"to_float({self.value(operand)})", WHOLE
        if source.name in STRUCTS or dtype.name in STRUCTS:
            return self._cast(Op("cast", (operand,), single), dtype)
        if not is_float(source) or dtype.kind not in "iu":
            return f"({self.ctype(dtype)}){self.value(operand, PREFIX)}", PREFIX
        if (source, dtype.name) != (single, "int32"):
            limits = np.iinfo(dtype)
            return self._call("to_integer", operand, Const.of(limits.min, dtype), Const.of(limits.max, dtype))
        if isinstance(operand, Op) and operand.name == "rint":
            return self._call("__float2int_rn", *operand.operands)
        return self._call("__float2int_rz", operand)

    def extreme(self, name: str, dtype: DType) -> str:
        self.use(overload if (overload := f"{self.ctype(dtype)}_{name}") in HELPERS else name)
        return name

    def _function(self, name: str, operands: Sequence[Expr]) -> Text:
        dtype = operands[-1].dtype
        if name == "complex":
            return f"{self.ctype(complex_type(dtype))}{{{', '.join(map(self.value, operands))}}}", WHOLE
        if name in ("real", "imag"):
            return f"{self.value(operands[0], WHOLE)}.{name}", WHOLE
        if name == "tf32":
            return self._call("to_tf32", *operands)
        if name == "reinterpret":
            return self._call(_REINTERPRET[dtype.name], *operands)
        if name in ("maximum", "minimum"):
            return f"{self.extreme(name, dtype)}({', '.join(map(self.value, operands))})", WHOLE
        if name in ("floor_divide", "remainder"):
            helper = "float_modulo" if is_float(dtype) else "modulo" if name == "remainder" else "quotient"
            return self._call(helper, *operands)
        if is_exp2(name, operands):
            name, operands = "exp2", operands[1:]
        if name in HELPERS:
            return self._call(name, *operands)
        return self._call(name.replace("abs", "fabs") + "f" * (dtype.itemsize == 4), *operands)

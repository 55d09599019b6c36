"""Reads of elements that do not lie side by side, and indices as vectors.

Lanes mostly read near each other, as in resampling and in the lookups of a smooth image. Two loads and a permutation
then take a sixth of a gather's time.
"""

from collections.abc import Set
from typing import NamedTuple

from ...ir.expr import Access, DType
from ...ir.index import Div, Index, Mod, Symbol, Var, index

FARTHEST = 1 << 30


class Offsets(NamedTuple):
    """An index as `start`, which the lanes share, plus 32 bits of their own.

    Those are the sum of `steps`, of multiples of `data`, and of multiples of `rounded`, each of which divides a phase
    plus what only the lane moves.
    """

    start: Index
    steps: Index
    data: dict[Symbol, int]
    rounded: list[tuple[Div | Mod, Index, Index, int]]
    range: tuple[float, float]


def offsets_of(position: Index, lane: Var, vectors: Set[Symbol]) -> Offsets | None:
    start, steps, data, rounded, own = index(position.const), index(0), {}, [], index(0)
    for atom, factor in position.terms.items():
        term, symbols = Index({atom: factor}), index(atom).symbols
        if lane not in symbols and vectors.isdisjoint(symbols):
            start += term
        elif symbols == {lane}:
            steps += term
        elif isinstance(atom, Symbol):
            data[atom], own = factor, own + term
        elif isinstance(atom, Div | Mod) and atom.divisor.fixed and vectors.isdisjoint(symbols):
            shared = atom.index.substitute({lane: 0})
            if (moved := atom.index - shared).symbols != {lane} or not 0 <= moved.range[0] <= moved.range[1] < FARTHEST:
                return None
            rounded.append((atom, shared % atom.divisor, moved, factor))
            start += shared // atom.divisor * factor if isinstance(atom, Div) else 0
            own += Index({type(atom)(index(Var("phase", atom.divisor)) + moved, atom.divisor): factor})
        else:
            return None
    low, high = (steps + own).range
    # An element of one axis is within 32 bits, however long the axis may be.
    fits = low > -FARTHEST and (high < FARTHEST or (list(data.values()) == [1] and not (steps.terms or rounded)))
    return Offsets(start, steps, data, rounded, (low, high)) if fits else None


def gather_for(load: Access, lane: Var, vectors: Set[Symbol], count: Index) -> str | None:
    """The function that reads these elements of an array of `count`, unless a load for each lane is better."""
    most, own = int(lane.extent.range[1]), offsets_of(load.address, lane, vectors)
    if not own or load.buffer.space == "registers" or load.dtype.itemsize < 4 or most < 4:
        return None
    if own.data or own.range[0] < 0:
        return "look_up" if own.data or own.range[1] - own.range[0] < 2 * most else None

    def is_near(lanes: int) -> bool:
        fewer = Var(lane.name, index(lanes))
        found = offsets_of(load.address.substitute({lane: fewer}), fewer, vectors)
        return bool(found and found.range[0] >= 0 and found.range[1] < 2 * lanes)

    # The same text serves vectors of 32 bytes.
    if count.range[0] >= 2 * most and own.start.range[0] >= 0 and own.range[1] < 2 * most and is_near(most // 2):
        return "permuted"
    return "gather" if own.range[1] < 3 * most else None


_GATHER = """
    $T $NAME(const $S* array, idx count, idx start, $int32 offsets) {
    #if defined(__AVX2__) && (defined(__AVX512VL__) || !defined(__AVX512F__)) && !defined(__clang__)
      enum { COUNT = sizeof($T) / sizeof($S) };
      const $S* const first = array + start;
      $T found = {0};
    #ifdef __AVX512VL__
      unsigned short far, all = 0xffff;
      __asm__("vptestmd %2, %1, %0" : "=k"(far) : "v"(offsets), "v"($splat@int32(-2 * COUNT)));
    #else
      $I all = ~($I){0};
      bool far;
      __asm__("vptest %2, %1" : "=@ccnz"(far) : "x"(offsets), "x"($splat@int32(-2 * COUNT)));
    #endif
      if (__builtin_expect(!far && start >= 0 && start + 2 * COUNT <= count, 1))
        return __builtin_shuffle(*(const $T*)first, *(const $T*)(first + COUNT), $plain_int32@I(offsets));
    #ifdef __AVX512VL__
      __asm__("INSTRUCTION (%2,%3,%c4), %0%{%1%}" : "+&v"(found), "+Yk"(all)
    #else
      __asm__("INSTRUCTION %1, (%2,%3,%c4), %0" : "+&x"(found), "+&x"(all)
    #endif
          : "r"(first), "v"(offsets), "i"(sizeof($S)), "m"(*(const $S(*)[])array));
      return found;
    #else
      return $EACH_LANE($T, array[start + offsets[lane]]);
    #endif
    }"""
_LOOK_UP = """
    $T $NAME(const $S* array, idx count, idx start, $int32 offsets) {  // in a window round the lanes' middle
      enum { COUNT = sizeof($T) / sizeof($S) };
      const idx low = (((idx)offsets[0] + offsets[COUNT - 1]) >> 1) + 1 - COUNT, moved = low > 0 ? low : 0;
      return $gather(array, count, start + moved, offsets - (int)moved);
    }"""
_PERMUTED = """
    $T $NAME(const $S* array, idx count, idx start, $int32 offsets) {  // all of which lie within two vectors
    #if defined(__AVX2__) && !defined(__clang__)
      enum { COUNT = sizeof($T) / sizeof($S) };
      const idx first = start < count - 2 * COUNT ? start : count - 2 * COUNT;
      const $T* const two = (const $T*)(array + first);
      return __builtin_shuffle(two[0], two[1], $plain_int32@I(offsets + (int)(start - first)));
    #else
      return $EACH_LANE($T, array[start + offsets[lane]]);
    #endif
    }"""
_COUNTED = """
    $T $NAME(idx start, $int32 offsets) {
      if (start > -(1 << 30) && start < 1 << 30) return $plain_int32((int)start + offsets);
      return $EACH_LANE($T, start + offsets[lane]);
    }"""


def gathering(name: str, dtype: DType) -> str | None:
    """The template of that name, if it is one of these."""
    gather = _GATHER.replace("INSTRUCTION", "vpgatherdd" if dtype.itemsize == 4 else "vpgatherdq")
    return {"gather": gather, "look_up": _LOOK_UP, "permuted": _PERMUTED, "counted": _COUNTED}.get(name)

"""One-pass CPU kernels in numba: the arithmetic of ``reference.py`` and ``formats.py`` over a table of addresses."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from numba import carray, njit, prange
from numba.extending import intrinsic
from numpy import float32 as f32
from numpy import int32 as i32
from numpy import uint32 as u32
from torch import Tensor

from hf_lr_extras.optim.kernels.coefficients import Coefficients
from hf_lr_extras.optim.kernels.formats import (
    BF16_NAN,
    BLOCK,
    FIRST_LEVELS,
    FP16_BIAS,
    FP16_FIRST_NORMAL,
    FP16_INF,
    FP16_NAN,
    FP16_SUBNORMAL_UNIT,
    MIX_1,
    MIX_2,
    SECOND_LEVELS,
    SMALLEST_SCALE,
)
from hf_lr_extras.optim.kernels.work import COLUMNS, EXP_AVG, EXP_AVG_SQ, EXTRA, GRAD, NOISE_KEY, SIZE, WEIGHT, Batch

FP32, BF16, FP16 = range(3)
KINDS = {torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16}
_STORAGE = {FP32: (np.float32, 4), BF16: (np.int16, 2), FP16: (np.int16, 2)}
"""The type that a kernel reads an element as, and its bytes."""
TILE = 1 << 14
"""Elements in one unit of work. Tiles do not depend on the number of threads, so neither do results."""

# numba widens every integer operation to 64 bits; the i32() and u32() around them keep the vector lanes narrow.
inline = njit(error_model="numpy", forceinline=True)


def _parallel(**options: Any) -> Callable[[Any], Any]:
    def compile_lazily(function: Any) -> Any:
        try:
            return njit(function, parallel=True, cache=True, **options)
        except RuntimeError:  # No folder can be written, so every process compiles for itself.
            return njit(function, parallel=True, **options)

    return compile_lazily


@intrinsic
def _pointer(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(address), generate


@inline
def _widen(stored: Any, remainder: Any, kind: int) -> Any:
    if kind == FP32:
        return f32(stored)
    bits = i32(stored)
    code = max(i32(((bits & 0x7FFF) << (16 if kind == BF16 else 13)) + remainder), i32(0))
    if kind == FP16:
        normal = i32(code | 0x7F800000) if code >= FP16_INF else i32(code + FP16_BIAS)
        code = f32(f32(code) * f32(FP16_SUBNORMAL_UNIT)).view(i32) if code < FP16_FIRST_NORMAL else normal
    return i32(code | (bits >> 15 << 31)).view(f32)


@inline
def _narrow(value: Any, noise: Any, kind: int) -> Any:
    dropped, bits = 16 if kind == BF16 else 13, f32(value).view(i32)
    code = i32(bits & 0x7FFFFFFF)
    if kind == FP16:
        subnormal = i32(min(abs(value), f32(2.0**-14)) * f32(1 / FP16_SUBNORMAL_UNIT))
        code = subnormal if code < FP16_BIAS + FP16_FIRST_NORMAL else min(i32(code - FP16_BIAS), i32(FP16_INF))
    code = i32(BF16_NAN if kind == BF16 else FP16_NAN) if value != value else code
    upper = i32(i32(code + (noise >> 16 - dropped)) >> dropped)
    return np.int16(upper | (bits >> 31 << 15)), np.int16(code - (upper << dropped))


@inline
def _random_bits(counter: Any) -> Any:
    x = u32(counter)
    x = u32(u32(x ^ x >> u32(16)) * u32(MIX_1))
    x = u32(u32(x ^ x >> u32(13)) * u32(MIX_2))
    return u32(x ^ x >> u32(16))


@inline
def _update(p: Any, g: Any, m: Any, v: Any, c: Any) -> Any:
    g = g + c.l2 * p if c.l2 else g
    m = m * c.beta1 + g * c.gain1
    v = v * c.beta2 + g * g * c.gain2
    direction = m / (np.sqrt(v) + c.eps) if c.rectified else m
    return p * c.keep - direction * c.step_size, m, v


@inline
def _tile(table: Any, ends: Any, index: int) -> Any:
    """The row that a tile belongs to, and its first element and length."""
    piece = np.searchsorted(ends, index, side="right")
    start = (index - (ends[piece - 1] if piece else 0)) * TILE
    return table[piece], start, min(TILE, table[piece, SIZE] - start)


@cache
def _update_kernel(kind: int, bits: int) -> Callable[..., None]:
    stored, width = _STORAGE[kind]

    @_parallel(error_model="numpy")
    def full(table: Any, ends: Any, c: Any, factor: Any) -> None:
        for index in prange(ends[-1]):
            row, start, n = _tile(table, ends, np.int64(index))
            weight = carray(_pointer(row[WEIGHT] + start * width), n, stored)
            grad = carray(_pointer(row[GRAD] + start * width), n, stored)
            first = carray(_pointer(row[EXP_AVG] + start * 4), n, np.float32)
            second = carray(_pointer(row[EXP_AVG_SQ] + start * 4), n, np.float32)
            remainder = carray(_pointer(row[EXTRA] + start * 2), n, np.int16)
            for i in range(n):
                p = _widen(weight[i], 0 if kind == FP32 else remainder[i], kind)
                p, first[i], second[i] = _update(p, _widen(grad[i], 0, kind) * factor, first[i], second[i], c)
                if kind == FP32:
                    weight[i] = p
                else:
                    weight[i], remainder[i] = _narrow(p, 0x8000, kind)

    @_parallel(error_model="numpy")
    def quantized(table: Any, ends: Any, c: Any, factor: Any) -> None:
        for index in prange(ends[-1]):
            row, tile_start, length = _tile(table, ends, np.int64(index))
            ms, vs, noise = np.empty(BLOCK, f32), np.empty(BLOCK, f32), np.empty(BLOCK, u32)
            for start in range(tile_start, tile_start + length, BLOCK):
                n, key = min(BLOCK, tile_start + length - start), row[NOISE_KEY] + start
                weight = carray(_pointer(row[WEIGHT] + start * width), n, stored)
                grad = carray(_pointer(row[GRAD] + start * width), n, stored)
                first = carray(_pointer(row[EXP_AVG] + start), n, np.int8)
                second = carray(_pointer(row[EXP_AVG_SQ] + start), n, np.uint8)
                scales = carray(_pointer(row[EXTRA] + start // BLOCK * 8), 2, np.float32)
                m_unit, v_unit = scales[0] * f32(FIRST_LEVELS**-2), scales[1] * f32(SECOND_LEVELS**-4)
                for i in range(n):
                    m, v = f32(first[i]), f32(second[i]) * f32(second[i])
                    ms[i], vs[i], noise[i] = m * abs(m) * m_unit, v * v * v_unit, _random_bits(key + i)
                # Magnitudes order as their bits do, and a maximum of integers is vectorised.
                m_top, v_top = i32(0), i32(0)
                for i in range(n):
                    p, m, v = _update(_widen(weight[i], 0, kind), _widen(grad[i], 0, kind) * factor, ms[i], vs[i], c)
                    weight[i] = p if kind == FP32 else _narrow(p, i32(noise[i] >> u32(16)), kind)[0]
                    ms[i], vs[i] = m, v
                    m_top, v_top = max(m_top, f32(abs(m)).view(i32)), max(v_top, f32(v).view(i32))
                scales[0], scales[1] = i32(m_top).view(f32), i32(v_top).view(f32)
                m_unit = f32(1) / max(scales[0], f32(SMALLEST_SCALE))
                v_unit = f32(1) / max(scales[1], f32(SMALLEST_SCALE))
                for i in range(n):
                    m_noise = (f32(i32(noise[i] & u32(255))) + f32(0.5)) * f32(1 / 256)
                    v_noise = (f32(i32(noise[i] >> u32(8) & u32(255))) + f32(0.5)) * f32(1 / 256)
                    level = i32(np.sqrt(abs(ms[i]) * m_unit) * f32(FIRST_LEVELS) + m_noise)
                    first[i] = -level if ms[i] < 0 else level
                    level = i32(np.sqrt(np.sqrt(vs[i] * v_unit)) * f32(SECOND_LEVELS) + v_noise)
                    second[i] = max(level, i32(vs[i] > 0))

    return quantized if bits == 8 else full


@cache
def _norm_kernel(kind: int) -> Callable[..., None]:
    stored, width = _STORAGE[kind]

    @_parallel(fastmath={"reassoc", "contract"})
    def squares(table: Any, ends: Any, sums: Any) -> None:
        for index in prange(ends[-1]):
            row, start, n = _tile(table, ends, np.int64(index))
            grad = carray(_pointer(row[GRAD] + start * width), n, stored)
            total = f32(0)
            for i in range(n):
                g = _widen(grad[i], 0, kind)
                total += g * g
            sums[index] = total

    return squares


@cache
def _average_kernel(kind: int, has_remainder: bool) -> Callable[..., None]:
    stored, width = _STORAGE[kind]

    @_parallel(error_model="numpy")
    def move(table: Any, ends: Any, share: Any) -> None:
        for index in prange(ends[-1]):
            row, start, n = _tile(table, ends, np.int64(index))
            average = carray(_pointer(row[EXP_AVG] + start * 4), n, np.float32)
            weight = carray(_pointer(row[WEIGHT] + start * width), n, stored)
            remainder = carray(_pointer(row[EXTRA] + start * 2), n, np.int16)
            for i in range(n):
                average[i] += share * (_widen(weight[i], remainder[i] if has_remainder else 0, kind) - average[i])

    return move


@cache
def _descent_kernel(kind: int, direction_kind: int) -> Callable[..., None]:
    stored, width = _STORAGE[kind]
    direction_stored, direction_width = _STORAGE[direction_kind]

    @_parallel(error_model="numpy")
    def descend(table: Any, ends: Any, keep: Any, step_size: Any) -> None:
        for index in prange(ends[-1]):
            row, start, n = _tile(table, ends, np.int64(index))
            weight = carray(_pointer(row[WEIGHT] + start * width), n, stored)
            direction = carray(_pointer(row[GRAD] + start * direction_width), n, direction_stored)
            remainder = carray(_pointer(row[EXTRA] + start * 2), n, np.int16)
            for i in range(n):
                kept = _widen(weight[i], 0 if kind == FP32 else remainder[i], kind) * keep
                # In double precision the product is exact, as it is in the fused multiply-add that torch uses.
                p = f32(kept - np.float64(step_size) * _widen(direction[i], 0, direction_kind))
                if kind == FP32:
                    weight[i] = p
                else:
                    weight[i], remainder[i] = _narrow(p, 0x8000, kind)

    return descend


def _tile_ends(table: np.ndarray) -> np.ndarray:
    """Take torch's thread count, and return the number of tiles up to the end of each row."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != threads:  # Starting numba's pool resets the OpenMP count that torch shares.
        torch.set_num_threads(threads)
    return np.cumsum(-(-table[:, SIZE] // TILE))


def run(batch: Batch) -> None:
    factor = 1.0 if batch.grad_factor is None else batch.grad_factor.item()
    scalars = Coefficients(*np.array(batch.coefficients, f32))
    _update_kernel(KINDS[batch.dtype], batch.bits)(batch.table, _tile_ends(batch.table), scalars, f32(factor))


def _table(columns: dict[int, Sequence[Tensor]]) -> np.ndarray:
    """The addresses of contiguous tensors, by column. A row's tensors have one size, and a column may be empty."""
    first = next(iter(columns.values()))
    table = np.zeros((len(first), COLUMNS), np.int64)
    table[:, SIZE] = np.fromiter(map(Tensor.numel, first), np.int64, len(first))
    for column, tensors in columns.items():
        table[: len(tensors), column] = np.fromiter(map(Tensor.data_ptr, tensors), np.int64, len(tensors))
    return table


def squared_norm(grads: list[Tensor]) -> Tensor:
    table = _table({GRAD: grads})
    ends = _tile_ends(table)
    sums = np.empty(ends[-1])
    _norm_kernel(KINDS[grads[0].dtype])(table, ends, sums)
    return torch.scalar_tensor(sums.sum(), dtype=torch.float32)


def move_average(
    share: float, averages: Sequence[Tensor], weights: Sequence[Tensor], remainders: Sequence[Tensor] = ()
) -> None:
    """Move each fp32 average by ``share`` towards its exact weight."""
    table = _table({EXP_AVG: averages, WEIGHT: weights, EXTRA: remainders})
    _average_kernel(KINDS[weights[0].dtype], bool(remainders))(table, _tile_ends(table), f32(share))


def descend(
    weights: list[Tensor], directions: Sequence[Tensor], remainders: Sequence[Tensor], keep: float, step_size: float
) -> None:
    """Muon's last stage, as in ``matrices.descend``."""
    table = _table({WEIGHT: weights, GRAD: directions, EXTRA: remainders})
    kernel = _descent_kernel(KINDS[weights[0].dtype], KINDS[directions[0].dtype])
    kernel(table, _tile_ends(table), f32(keep), f32(step_size))
    torch.autograd.graph.increment_version(weights)

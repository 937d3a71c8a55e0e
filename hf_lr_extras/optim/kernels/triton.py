"""The CUDA kernel in Triton: the arithmetic of ``reference.py`` and ``formats.py``, all tensors in one launch."""

# Triton reads annotations as kernel types, so only compile-time arguments carry one.
# mypy: disable-error-code="no-untyped-def"

import os
import tempfile

import numpy as np
import torch
import triton
import triton.language as tl

from hf_lr_extras.optim.kernels import formats, work
from hf_lr_extras.optim.transfer import to_device

try:
    os.makedirs(triton.knobs.cache.dir, exist_ok=True)
    tempfile.TemporaryFile(dir=triton.knobs.cache.dir).close()
except OSError:  # A read-only home. Triton cannot compile without a folder to write to.
    _cache = tempfile.TemporaryDirectory()
    triton.knobs.cache.dir = _cache.name

KINDS = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
TILES = {32: (1024, 4), 8: (2048, 4)}
"""Elements and warps of one program, by the bits of a moment."""

SIZE, WEIGHT, EXP_AVG, EXP_AVG_SQ, EXTRA, GRAD, NOISE_KEY, COLUMNS = map(
    tl.constexpr,
    (work.SIZE, work.WEIGHT, work.EXP_AVG, work.EXP_AVG_SQ, work.EXTRA, work.GRAD, work.NOISE_KEY, work.COLUMNS),
)
BLOCK, FIRST_LEVELS, SECOND_LEVELS, SMALLEST_SCALE, MIX_1, MIX_2 = map(
    tl.constexpr,
    (formats.BLOCK, formats.FIRST_LEVELS, formats.SECOND_LEVELS, formats.SMALLEST_SCALE, formats.MIX_1, formats.MIX_2),
)
FIRST_UNIT, SECOND_UNIT = map(tl.constexpr, (formats.FIRST_LEVELS**-2, formats.SECOND_LEVELS**-4))
FP16_BIAS, FP16_FIRST_NORMAL, FP16_SUBNORMAL_UNIT = map(
    tl.constexpr, (formats.FP16_BIAS, formats.FP16_FIRST_NORMAL, formats.FP16_SUBNORMAL_UNIT)
)
FP16_INF, FP16_NAN, BF16_NAN = map(tl.constexpr, (formats.FP16_INF, formats.FP16_NAN, formats.BF16_NAN))


@triton.jit
def _widen(weight, remainder, KIND: tl.constexpr):
    bits = weight.to(tl.int16, bitcast=True).to(tl.int32)
    if tl.bfloat16 == KIND:
        code = tl.maximum(((bits & 0x7FFF) << 16) + remainder, 0)
    else:
        code = tl.maximum(((bits & 0x7FFF) << 13) + remainder, 0)
        normal = tl.where(code >= FP16_INF, code | 0x7F800000, code + FP16_BIAS)
        subnormal = (code.to(tl.float32) * FP16_SUBNORMAL_UNIT).to(tl.int32, bitcast=True)
        code = tl.where(code < FP16_FIRST_NORMAL, subnormal, normal)
    return (code | (bits >> 15 << 31)).to(tl.float32, bitcast=True)


@triton.jit
def _narrow(value, noise, KIND: tl.constexpr):
    bits = value.to(tl.int32, bitcast=True)
    code = bits & 0x7FFFFFFF
    if tl.bfloat16 == KIND:
        code = tl.where(value != value, BF16_NAN, code)
        upper = (code + noise) >> 16
        left = code - (upper << 16)
    else:
        subnormal = (tl.minimum(tl.abs(value), 1e-4) * (1 / FP16_SUBNORMAL_UNIT)).to(tl.int32)
        code = tl.where(code < FP16_BIAS + FP16_FIRST_NORMAL, subnormal, tl.minimum(code - FP16_BIAS, FP16_INF))
        code = tl.where(value != value, FP16_NAN, code)
        upper = (code + (noise >> 3)) >> 13
        left = code - (upper << 13)
    return (upper | (bits >> 31 << 15)).to(tl.int16).to(KIND, bitcast=True), left.to(tl.int16)


@triton.jit
def _pointer(row, column, start, KIND: tl.constexpr, WHOLE: tl.constexpr):
    pointer = tl.load(row + column).to(tl.pointer_type(KIND)) + start
    if WHOLE:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _update_tile(
    row, start, factor, c, KIND: tl.constexpr, BITS: tl.constexpr, TILE: tl.constexpr, WHOLE: tl.constexpr
):
    l2, beta1, gain1, beta2, gain2, keep, step_size, eps, rectified = c
    blocks = tl.arange(0, TILE // BLOCK)
    index = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    length = TILE if WHOLE else tl.minimum(tl.load(row + SIZE) - start, TILE).to(tl.int32)
    inside = index < length

    weights = _pointer(row, WEIGHT, start, KIND, WHOLE) + index
    p = tl.load(weights, inside, 0.0)
    g = tl.load(_pointer(row, GRAD, start, KIND, WHOLE) + index, inside, 0.0).to(tl.float32) * factor
    if BITS == 8:
        firsts = _pointer(row, EXP_AVG, start, tl.int8, WHOLE) + index
        seconds = _pointer(row, EXP_AVG_SQ, start, tl.uint8, WHOLE) + index
        scales = _pointer(row, EXTRA, start // BLOCK * 2, tl.float32, False) + blocks * 2
        used = blocks * BLOCK < length
        m = tl.load(firsts, inside, 0).to(tl.float32)
        v = tl.load(seconds, inside, 0).to(tl.float32)
        m = m * tl.abs(m) * (tl.load(scales, used, 0.0) * FIRST_UNIT)[:, None]
        v = (v * v) * (v * v) * (tl.load(scales + 1, used, 0.0) * SECOND_UNIT)[:, None]
        p = p.to(tl.float32)
    else:
        firsts = _pointer(row, EXP_AVG, start, tl.float32, WHOLE) + index
        seconds = _pointer(row, EXP_AVG_SQ, start, tl.float32, WHOLE) + index
        m = tl.load(firsts, inside, 0.0)
        v = tl.load(seconds, inside, 0.0)
        if tl.float32 != KIND:
            remainders = _pointer(row, EXTRA, start, tl.int16, WHOLE) + index
            p = _widen(p, tl.load(remainders, inside, 0).to(tl.int32), KIND)

    g = tl.where(l2 != 0, g + l2 * p, g)
    m = tl.fma(m, beta1, g * gain1)
    v = tl.fma(v, beta2, g * g * gain2)
    p = tl.fma(tl.where(rectified != 0, m / (tl.sqrt(v) + eps), m), -step_size, p * keep)

    if BITS == 8:
        x = (tl.load(row + NOISE_KEY) + start).to(tl.uint32) + index.to(tl.uint32)
        x = (x ^ x >> 16) * MIX_1
        x = (x ^ x >> 13) * MIX_2
        x = x ^ x >> 16
        if tl.float32 != KIND:
            p = _narrow(p, (x >> 16).to(tl.int32), KIND)[0]
        m_scale, v_scale = tl.max(tl.abs(m), 1), tl.max(v, 1)
        m_level = tl.sqrt(tl.abs(m) * (1 / tl.maximum(m_scale, SMALLEST_SCALE))[:, None]) * FIRST_LEVELS
        v_level = tl.sqrt(tl.sqrt(v * (1 / tl.maximum(v_scale, SMALLEST_SCALE))[:, None])) * SECOND_LEVELS
        first = (m_level + ((x & 255).to(tl.float32) + 0.5) * (1 / 256)).to(tl.int32)
        second = (v_level + ((x >> 8 & 255).to(tl.float32) + 0.5) * (1 / 256)).to(tl.int32)
        tl.store(firsts, tl.where(m < 0, -first, first).to(tl.int8), inside)
        tl.store(seconds, tl.maximum(second, (v > 0).to(tl.int32)).to(tl.uint8), inside)
        tl.debug_barrier()  # Every thread has read the old scales.
        tl.store(scales, m_scale, used)
        tl.store(scales + 1, v_scale, used)
    else:
        tl.store(firsts, m, inside)
        tl.store(seconds, v, inside)
        if tl.float32 != KIND:
            p, left = _narrow(p, 0x8000, KIND)
            tl.store(remainders, left, inside)
    tl.store(weights, p, inside)


@triton.jit(do_not_specialize=["rows"])
def update_kernel(
    table,
    rows,
    grad_factor,
    l2,
    beta1,
    gain1,
    beta2,
    gain2,
    keep,
    step_size,
    eps,
    rectified,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
    TILE: tl.constexpr,
):
    """Update one tile. After its rows, ``table`` holds the number of tiles before each."""
    tile, before = tl.program_id(0), table + rows * COLUMNS
    low, high = 0, rows
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(before + middle) <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    row, start = table + low * COLUMNS, (tile - tl.load(before + low)) * TILE

    factor = 1.0 if grad_factor is None else tl.load(grad_factor)
    c = (l2, beta1, gain1, beta2, gain2, keep, step_size, eps, rectified)
    address_bits = tl.load(row + WEIGHT) | tl.load(row + GRAD) | tl.load(row + EXTRA)
    address_bits |= tl.load(row + EXP_AVG) | tl.load(row + EXP_AVG_SQ)
    # Only a whole, aligned tile can be moved 16 bytes at a time.
    if (address_bits % 16 == 0) & (start + TILE <= tl.load(row + SIZE)):
        _update_tile(row, start, factor, c, KIND, BITS, TILE, True)
    else:
        _update_tile(row, start, factor, c, KIND, BITS, TILE, False)


def launch_options(dtype: torch.dtype, bits: int) -> dict:
    """The kernel's compile-time arguments and the compiler's options."""
    tile, warps = TILES[bits]
    # Without fused multiply-adds of the compiler's choosing, whole and partial tiles and all dtypes round alike.
    return {"KIND": KINDS[dtype], "BITS": bits, "TILE": tile, "num_warps": warps, "enable_fp_fusion": False}


def run(batch: work.Batch) -> None:
    options = launch_options(batch.dtype, batch.bits)
    tiles = -(-batch.table[:, work.SIZE] // options["TILE"])
    table = to_device(torch.from_numpy(np.concatenate([batch.table.ravel(), tiles.cumsum() - tiles])), batch.device)
    with torch.cuda.device_of(table):
        update_kernel[(int(tiles.sum()),)](table, len(tiles), batch.grad_factor, *batch.coefficients, **options)

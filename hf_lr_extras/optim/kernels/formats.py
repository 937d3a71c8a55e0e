"""How weights and moments are stored between updates, in plain torch. The kernels repeat only the arithmetic.

**16-bit weights.** The magnitude of an fp32 value is written as an integer *code*: the bits that it has in the 16-bit
type, followed by the mantissa bits that the type drops. The weight keeps the code rounded to its upper bits, and an
int16 *remainder* keeps what is left. Whatever the remainder, the pair rounds back to the weight, so a weight that the
user overwrites stays as written.

**8-bit moments.** Each block of ``BLOCK`` values has an fp32 scale, its largest magnitude. The first moment is kept
as ``127 (m/scale)**(1/2)`` and the second as ``255 (v/scale)**(1/4)``, which spends the levels on small values. Both
are rounded stochastically, because an update often moves a moment by less than one level.
"""

import torch
from torch import Tensor

VERSION = 3
STATE_TENSORS = ("exp_avg", "exp_avg_sq", "remainder", "scales")
BLOCK = 128
DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
FIRST_LEVELS, SECOND_LEVELS = 127.0, 255.0
SMALLEST_SCALE = 1e-37

# fp16 has another exponent bias than fp32, and below 2**-14 a fixed spacing.
FP16_BIAS = 112 << 23
FP16_FIRST_NORMAL = 1 << 23
FP16_SUBNORMAL_UNIT = 2.0**-37
FP16_INF, FP16_NAN, BF16_NAN = 0x7C00 << 13, 0x7E00 << 13, 0x7FC0 << 16

# Two rounds of multiply and xor-shift; the multipliers are the odd constants of MurmurHash3's finaliser.
MIX_1, MIX_2 = 0x85EBCA6B, 0xC2B2AE35
_WORD = 0xFFFFFFFF


def widen(weight: Tensor, remainder: Tensor | None) -> Tensor:
    """The fp32 value of a 16-bit weight and its remainder."""
    if remainder is None:
        return weight.float()
    rounded = weight.float()
    code = _code(rounded, weight.dtype).add_(remainder.int()).clamp_(min=0)
    return _magnitude(code, weight.dtype).copysign_(rounded)


def narrow(value: Tensor, dtype: torch.dtype, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Split fp32 values into 16-bit weights and remainders: to the nearest, or stochastically by 16 bits of noise."""
    dropped, code = DROPPED_BITS[dtype], _code(value, dtype)
    rounded = (code + (1 << dropped - 1 if noise is None else noise >> 16 - dropped)).bitwise_and_(-1 << dropped)
    remainder = code.sub_(rounded).short()
    return _magnitude(rounded, dtype).copysign_(value).to(dtype), remainder


def _code(value: Tensor, dtype: torch.dtype) -> Tensor:
    magnitude = value.abs()
    bits = magnitude.view(torch.int32)
    if dtype == torch.bfloat16:
        return bits.clamp_(max=BF16_NAN)
    subnormal = (magnitude / FP16_SUBNORMAL_UNIT).int()
    code = torch.where(bits < FP16_BIAS + FP16_FIRST_NORMAL, subnormal, bits - FP16_BIAS).clamp_(max=FP16_INF)
    return code.masked_fill_(value.isnan(), FP16_NAN)


def _magnitude(code: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.bfloat16:
        return code.view(torch.float32)
    normal = torch.where(code >= FP16_INF, code | 0x7F800000, code + FP16_BIAS).view(torch.float32)
    return torch.where(code < FP16_FIRST_NORMAL, code * FP16_SUBNORMAL_UNIT, normal)


def noise_key(update: int, parameter: int) -> int:
    """The first counter of a parameter's noise at an update. Every rank, and a resumed run, get the same one."""
    return (update * 0x9E3779B97F4A7C15 + parameter * 0xD1B54A32D192ED03) >> 32 & _WORD


def random_bits(key: int, count: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """For ``count`` elements, 16 bits to round the weight and a fraction in (0, 1) to round each moment."""
    x = torch.arange(key, key + count, device=device) & _WORD
    x = (x ^ x >> 16) * MIX_1 & _WORD
    x = (x ^ x >> 13) * MIX_2 & _WORD
    x ^= x >> 16
    return (x >> 16).int(), ((x & 255) + 0.5) / 256, ((x >> 8 & 255) + 0.5) / 256


def _per_element(scales: Tensor, count: int) -> Tensor:
    return scales.repeat_interleave(BLOCK)[:count]


def _shares(magnitudes: Tensor) -> tuple[Tensor, Tensor]:
    scales = torch.nn.functional.pad(magnitudes, (0, -len(magnitudes) % BLOCK)).view(-1, BLOCK).amax(1)
    return magnitudes * _per_element(1 / scales.clamp(min=SMALLEST_SCALE), len(magnitudes)), scales


def decode_moments(first: Tensor, second: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The fp32 moments of flat 8-bit codes; ``scales`` has a row for each block."""
    m, v = first.float(), second.float().square()
    m = m * m.abs() * _per_element(scales[:, 0] * FIRST_LEVELS**-2, len(m))
    return m, v * v * _per_element(scales[:, 1] * SECOND_LEVELS**-4, len(v))


def encode_moments(m: Tensor, v: Tensor, m_noise: Tensor | float, v_noise: Tensor | float) -> tuple[Tensor, ...]:
    """The codes and scales of flat fp32 moments. A second moment never rounds to 0, which would leave only ``eps``."""
    (m_share, m_scales), (v_share, v_scales) = _shares(m.abs()), _shares(v)
    first = (m_share.sqrt() * FIRST_LEVELS + m_noise).floor().copysign(m)
    second = (v_share.sqrt().sqrt() * SECOND_LEVELS + v_noise).floor().maximum((v > 0).float())
    return first.to(torch.int8), second.to(torch.uint8), torch.stack([m_scales, v_scales], 1)

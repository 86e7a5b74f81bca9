"""CRC-32. zlib-ng is several times faster, and is a dependency; a bare environment makes do with Python's zlib."""

import zlib
from collections.abc import Callable

_POLYNOMIAL = 0xEDB88320  # Bits are reflected throughout: the highest is the coefficient of x**0.
_X_TO_THE_8 = 1 << 23


def combine_by_hand(first: int, second: int, second_length: int) -> int:
    """The checksum of two byte strings in a row: the first's, times x to the power of the second's bits, plus its."""
    power = _X_TO_THE_8
    while second_length:
        if second_length & 1:
            first = _multiply(first, power)
        power, second_length = _multiply(power, power), second_length >> 1
    return first ^ second


def _multiply(a: int, b: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        product ^= b if a >> bit & 1 else 0
        b = b >> 1 ^ (_POLYNOMIAL if b & 1 else 0)
    return product


crc32: Callable[..., int]
crc32_combine: Callable[[int, int, int], int]
try:
    from zlib_ng import zlib_ng

    crc32, crc32_combine = zlib_ng.crc32, zlib_ng.crc32_combine
except ImportError:
    crc32, crc32_combine = zlib.crc32, combine_by_hand

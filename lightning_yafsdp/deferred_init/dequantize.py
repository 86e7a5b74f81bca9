"""Read quantized weights as floating-point tensors: FP8 in blocks as in DeepSeek-V3, and MXFP4 as in gpt-oss."""

from dataclasses import dataclass
from typing import Any

import torch

from lightning_yafsdp.deferred_init.stored_tensor import JoinedTensor, StoredTensor

_MXFP4_BLOCK = 32  # elements that share a scale, two in each byte
_MXFP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # The fourth bit is the sign.
_MXFP4_EXPONENT_BIAS = 127


@dataclass(frozen=True, kw_only=True, slots=True)
class _Fp8Matrix(StoredTensor):
    """A matrix with one scale for each block. The last block of a row or a column may be smaller."""

    codes: StoredTensor
    scales: StoredTensor
    block: tuple[int, int]

    def read(self, elements: range) -> torch.Tensor:
        (height, width), columns = self.block, self.shape[1]
        rows = _covering(elements, columns)
        block_rows = _covering(rows, height)
        values, scales = _read_rows(self.codes, rows).to(self.dtype), _read_rows(self.scales, block_rows)
        scales = scales[torch.arange(rows.start, rows.stop, device="cpu") // height - block_rows.start]
        for part, scale in zip(values.split(width, dim=1), scales.split(1, dim=1), strict=True):
            part.mul_(scale)
        start = elements.start - rows.start * columns
        return values.flatten()[start : start + len(elements)]


@dataclass(frozen=True, kw_only=True, slots=True)
class _Mxfp4Matrix(StoredTensor):
    """One expert's matrix. The file holds its transpose, so a range is spread over all of it, and all of it is read."""

    codes: StoredTensor
    scales: StoredTensor
    expert: int

    def read(self, elements: range) -> torch.Tensor:
        own = range(self.expert, self.expert + 1)
        codes, scales = _read_rows(self.codes, own), _read_rows(self.scales, own)
        magnitudes = torch.tensor(_MXFP4_MAGNITUDES, dtype=self.dtype, device="cpu")
        nibbles = torch.stack([codes % 16, codes // 16], dim=-1).view(-1, _MXFP4_BLOCK)
        values = torch.cat([magnitudes, -magnitudes])[nibbles.int()]
        values.ldexp_(scales.view(-1, 1).int() - _MXFP4_EXPONENT_BIAS)
        return values.view(self.shape[::-1]).t().flatten()[elements.start : elements.stop]


def can_dequantize(config: dict[str, Any]) -> bool:
    """Whether this content of a config.json declares one of the two formats."""
    match config.get("quantization_config"):
        case {"quant_method": "fp8", **others}:
            return others.get("fmt", "e4m3") == "e4m3" and _fp8_block(config) is not None
        case {"quant_method": "mxfp4"}:
            return True
    return False


def fp8_matrix(key: str, codes: StoredTensor, scales: StoredTensor, config: dict[str, Any]) -> StoredTensor:
    """`config` is the content of the config.json beside the files. The scales' shape does not tell the block size."""
    if (block := _fp8_block(config)) is None:
        raise ValueError(
            f"{key} is quantized to FP8, but the config.json beside the files is missing, is not valid JSON, or has no "
            "quantization_config with a weight_block_size of two integers. Fetch the model's own config.json, or load "
            "an unquantized copy."
        )
    height, width = block
    expected = (len(_covering(range(codes.shape[0]), height)), len(_covering(range(codes.shape[1]), width)))
    if scales.shape != expected:
        raise ValueError(
            f"{key} is {codes.shape} in blocks of {height} x {width}, so it needs {expected} scales, and it has "
            f"{scales.shape}. Use the config.json that was published with the files."
        )
    return _Fp8Matrix(shape=codes.shape, dtype=torch.float32, codes=codes, scales=scales, block=block)


def mxfp4_experts(key: str, codes: StoredTensor, scales: StoredTensor) -> StoredTensor:
    """Return a tensor of shape (experts, inputs, outputs), in bfloat16, which holds every MXFP4 value exactly."""
    are_bytes = codes.dtype == scales.dtype == torch.uint8
    if not are_bytes or len(scales.shape) != 3 or codes.shape != (*scales.shape, _MXFP4_BLOCK // 2):
        raise ValueError(
            f"{key} is quantized, but not to MXFP4: its blocks are {codes.shape} of {codes.dtype}, and its scales "
            f"{scales.shape} of {scales.dtype}. Load an unquantized copy."
        )
    experts, outputs, blocks = scales.shape
    shape, dtype = (blocks * _MXFP4_BLOCK, outputs), torch.bfloat16
    parts = (_Mxfp4Matrix(shape=shape, dtype=dtype, codes=codes, scales=scales, expert=i) for i in range(experts))
    return JoinedTensor(shape=(experts, *shape), dtype=dtype, parts=tuple(parts))


def _fp8_block(config: dict[str, Any]) -> tuple[int, int] | None:
    match config:
        case {"quantization_config": {"weight_block_size": [int(height), int(width)]}} if min(height, width) > 0:
            return height, width
    return None


def _covering(items: range, size: int) -> range:
    """Return the indices of the groups of this size in which the items lie."""
    return range(items.start // size, (items.stop + size - 1) // size)


def _read_rows(stored: StoredTensor, rows: range) -> torch.Tensor:
    size = torch.Size(stored.shape[1:]).numel()
    return stored.read(range(rows.start * size, rows.stop * size)).view(len(rows), size)

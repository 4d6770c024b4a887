"""Takes small codes out of the bytes that they share."""

import torch


def word_count(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def unpack(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """Each row is a stream of codes, lowest bits first, in integers of any size. Gives uint8 [rows, count]."""
    rows = len(words)
    data = words.flatten().view(torch.uint8).view(rows, -1)
    if bits == 4:
        pairs = data.to(torch.int16)
        data = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    elif bits == 2:
        fours = data.to(torch.int32)
        data = fours.bitwise_or_(fours << 12).bitwise_or_(fours << 6).bitwise_and_(0x03030303).view(torch.uint8)
    elif bits != 8:
        data = _spread(torch.nn.functional.pad(data, (0, -data.shape[1] % bits)), bits).view(rows, -1)
    return data[:, :count].contiguous()


def _spread(data: torch.Tensor, bits: int) -> torch.Tensor:
    """Eight codes fill `bits` bytes. They move apart within 64 bits: by fours, by twos, and then one by one."""
    eights = torch.nn.functional.pad(data.view(-1, bits), (0, 8 - bits)).view(torch.int64)
    for codes in (4, 2, 1):
        low = sum((1 << codes * bits) - 1 << at for at in range(0, 64, 16 * codes))
        high = (eights >> codes * bits).bitwise_and_(low).bitwise_left_shift_(8 * codes)
        eights.bitwise_and_(low).bitwise_or_(high)
    return eights.view(torch.uint8)

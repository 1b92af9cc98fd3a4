"""The constants of the trellis code, from scripts/trellis_tables.py. Stored checkpoints depend on the tables."""

from typing import NamedTuple

import torch


class Code(NamedTuple):
    error: float  # the mean squared error on unit normal values, times 4 ** bits
    unit: float  # a level's size, in deviations of those values
    tables: str  # three of 16 bytes, in hexadecimal


# By the rate, in half bits for each weight.
CODES = {
    2: Code(
        1.187,
        0.02940,
        "133d0522380034172a062c01003d0428 0009090a11050e000609020e000b0011 00100031202000312a002c0b1b213100",
    ),
    3: Code(
        1.248,
        0.04652,
        "24133713270e23000a24152f1330011e 12100d11080b0f10120f0d1818120900 1f00172900272e0d1e16080c0b191c1a",
    ),
    4: Code(
        1.247,
        0.04837,
        "04213014312305192c19091a1d0c2639 0400090609010b0a0d08020d0c040f02 2727181400191e2a1f370c040f0c2f1e",
    ),
    5: Code(
        1.337,
        0.05320,
        "0e0023161508281b0b1d3215280b1823 070c09070a000c0b09090c060d0e1203 19053a1c2f10192d26390e2200272212",
    ),
    6: Code(
        1.356,
        0.05290,
        "1d25110c1a010c160f1a0024202b0714 0b00120804150e1c1806171c120c070e 281a0837001e202e10101d1732081626",
    ),
    7: Code(
        1.314,
        0.05967,
        "25021b1e202b1116193608140e27202f 060d041a130f00130a090a020f0b0810 250620172710141c1b132f0d18210a00",
    ),
    8: Code(
        1.308,
        0.05801,
        "26232b0f13081c1f131b0c0f03181600 0b151425210e121b04190c00071e1017 22121b0915100d001d2f0526161f1829",
    ),
    9: Code(
        1.346,
        0.05908,
        "001c1f32150a25221328171a2c06100d 09000a101a170b1105120d0e0714020c 290a20161b1e2300140e06251133182d",
    ),
    10: Code(
        1.395,
        0.05764,
        "132115240c19170e1e0428111c00082c 3528250a1f111a001721051d14312c0e 0b1303121c090d1710001e1507050e19",
    ),
    12: Code(
        1.559,
        0.03342,
        "112a2116271f381b252f000e07324018 340e404b00603a29582179466c2f1951 3d00242b271a2e08210f32171e134636",
    ),
    16: Code(
        5.731,
        0.03100,
        "000102030405060708090a0b0c0d0e0f 00102030405060708090a0b0c0d0e0f0 00000000000000000000000000000000",
    ),
}
TABLES = (
    torch.tensor(
        [[*bytes.fromhex(CODES[rate].tables if rate in CODES else "00" * 48)] for rate in range(17)], device="cpu"
    )
    .byte()
    .view(17, 3, 16)
)

"""Refuses a torch that the kernels were not built for, before anything reaches into its internals."""

import re

import torch

from quantpass.errors import UnsupportedTorchError

OLDEST, NEWEST = (2, 11), (2, 16)


def check_torch(version: str) -> None:
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST:
        raise UnsupportedTorchError(
            "quantpass needs torch {}.{} to {}.{}, and this is torch {}. ".format(*OLDEST, *NEWEST, version)
            + "Run pip install 'torch>={}.{},<{}.{}'.".format(*OLDEST, NEWEST[0], NEWEST[1] + 1)
        )


check_torch(torch.__version__)

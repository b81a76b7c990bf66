import torch

from decoder_service.models.rotary import Rotary
from shared.ops import load_ops


def angles(spec, positions):
    """[rows, rope, cos or sin, frequency], from `positions` [rows, axes]."""
    rotary = Rotary(spec, load_ops(torch.device("cpu")), len(positions))
    for call in rotary.calls(torch.as_tensor(positions).T.contiguous()):
        call()
    return torch.stack([torch.stack(pair, 1) for pair in rotary.angles(len(positions))], 1).numpy()

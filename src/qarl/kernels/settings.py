"""The choice of device. Checking it does not import torch."""

from typing import Annotated, Literal

from qarl.settings import Incidental, Settings

BackwardName = Literal["auto", "float"]


class DeviceSettings(Settings):
    device: Annotated[Literal["auto", "cpu", "cuda"], Incidental] = "auto"
    """Where the model runs. auto takes an NVIDIA GPU if there is one that the kernels support."""

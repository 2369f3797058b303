"""Models, as recipes that build programs from a checkpoint."""

from kernelserve.models.decoder import Decoder

__all__ = ["Decoder"]

"""Stand-ins for a model's modules."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kernelserve import _arrays, checkpoints
from kernelserve._client import Client
from kernelserve.torch.operands import Operand, checked
from kernelserve.torch.trimul import trimul


def _weights_of(module: torch.nn.Module) -> dict[str, Tensor | None]:
    """named_parameters() is slow, and would leave out a parameter that two modules share."""
    # `torch.nn.utils.parametrize` turns a parameter into an attribute that it computes.
    computed = module._modules.get("parametrizations", ())
    return {**module._parameters, **{kind: getattr(module, kind) for kind in computed}}


class TriMul(torch.nn.Module):
    """A triangle multiplicative update. Its parameters are named as the operator's inputs.

    `options` are the operator's attributes, such as `residual` and `eps`, or keywords of
    `Client.run`, such as `kernel` and `timeout`. `gate` defaults to AlphaFold's. With an f32 `x`,
    `precision` follows PyTorch's `allow_tf32`.
    """

    def __init__(
        self,
        weights: Mapping[str, Any],
        *,
        direction: str,
        client: Client | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.direction, self.client, self.options = direction, client, options
        for name, value in weights.items():
            module, _, kind = name.partition(".")
            if not hasattr(self, module):
                self.add_module(module, torch.nn.Module())
            data = _arrays.to_torch(_arrays.to_numpy(value, name).copy())
            # Frozen parameters would let a training loop run on without ever changing them.
            parameter = torch.nn.Parameter(data, requires_grad=data.is_floating_point())
            self.get_submodule(module).register_parameter(kind, parameter)

    @classmethod
    def from_state_dict(
        cls,
        state_dict: checkpoints.Checkpoint,
        prefix: str = "",
        *,
        direction: str,
        layer: int | None = None,
        **options: Any,
    ) -> "TriMul":
        """Copies the block that `kernelserve.checkpoints.trimul_weights` finds."""
        weights = checkpoints.trimul_weights(state_dict, prefix, direction=direction, layer=layer)
        return cls(weights, direction=direction, **options)

    def forward(self, x: Operand, mask: Operand | None = None) -> Tensor:
        weights = {
            f"{name}.{kind}": checked(value, name)
            for name, module in self._modules.items()
            if module is not None
            for kind, value in _weights_of(module).items()
            if value is not None
        }
        return trimul(x, mask, weights, self.client, direction=self.direction, **self.options)

"""A model's state as dense tensors, which is all that a safetensors file can hold."""

import torch
from torch import Tensor, nn


def dense_state(module: nn.Module) -> dict[str, Tensor]:
    """A sparse tensor becomes NAME.indices and NAME.values. Extra state that is no tensor is left out."""
    dense = {}
    for name, value in module.state_dict().items():
        if isinstance(value, Tensor) and value.layout == torch.strided:
            dense[name] = value
        elif isinstance(value, Tensor):
            sparse = value.to_sparse_coo().coalesce()
            dense |= {f"{name}.indices": sparse.indices(), f"{name}.values": sparse.values()}
    return {name: tensor.detach().cpu().clone().contiguous() for name, tensor in dense.items()}


def load_dense_state(module: nn.Module, dense: dict[str, Tensor]) -> None:
    """Undo `dense_state`. The module keeps its own extra state."""
    state = dict(dense)
    for name, own in module.state_dict().items():
        if not isinstance(own, Tensor):
            state[name] = own
        elif {f"{name}.indices", f"{name}.values"} <= state.keys():
            indices, values = state.pop(f"{name}.indices"), state.pop(f"{name}.values")
            sparse = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True)
            state[name] = sparse.to_sparse(layout=own.layout)
    module.load_state_dict(state)

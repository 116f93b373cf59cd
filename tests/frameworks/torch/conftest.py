import pytest

# torch's own modules raise these whatever model they are given.
TORCHS_OWN = (
    "ignore::DeprecationWarning:torch",
    "ignore:.*`torch.jit.[a-z_]+` is deprecated",
    "ignore:The .grad attribute of a Tensor that is not a leaf:UserWarning:torch",
    "ignore:.*LeafSpec:FutureWarning",
    "ignore:You are using the legacy TorchScript-based ONNX export",
    "ignore:Attempted to insert a get_attr Node:UserWarning:torch",
)


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.filterwarnings(*TORCHS_OWN))

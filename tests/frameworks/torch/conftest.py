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


def pytest_generate_tests(metafunc):
    if "node" in metafunc.fixturenames:
        ways = ["python", *(["native"] if "native" in metafunc.config.getoption("frameworks") else [])]
        metafunc.parametrize("node", ways, indirect=True)


@pytest.fixture
def node(request):
    """Runs a test without the native node, and again with it. Then no call may take Python's Function."""
    # MXNet's environment loads this file too, and has no torch.
    from tests.frameworks.torch.nodes import using_node

    with using_node(request.param == "native", counts_python=True) as log:
        yield log
    assert not (log.by_python if log.is_native else log.by_node)

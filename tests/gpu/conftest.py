from tests.kernels.gpu.watching import require_gpu


def pytest_configure():
    require_gpu()

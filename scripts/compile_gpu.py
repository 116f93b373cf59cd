"""Compiles every op of the catalogue for sm_80 and sm_90, in each dtype and layout. It needs no GPU."""

import argparse

import triton

from gradsmith.frameworks.torch.tensors import DTYPES
from tests.kernels.gpu.ahead_of_time import CAPABILITIES, CATALOGUE, catalogue_kernels, check, empty_cache


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=CATALOGUE, default=CATALOGUE, metavar="OP")
    total = 0
    with empty_cache():
        for name in parser.parse_args().ops:
            kernels = [kernel for dtype in DTYPES.values() for kernel in catalogue_kernels(name, dtype)]
            binaries = [check(kernel, capability) for kernel in kernels for capability in CAPABILITIES]
            total += len(binaries)
            print(f"{name}: {len(binaries)} binaries", flush=True)
    print(f"Triton {triton.__version__} compiled {total} binaries.")


if __name__ == "__main__":
    main()

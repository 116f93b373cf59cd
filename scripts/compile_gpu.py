"""Compiles the catalogue, scans and reductions for sm_80 and sm_90, in each dtype. It needs no GPU."""

import argparse

import triton

from gradsmith.frameworks.torch.tensors import DTYPES
from tests.kernels.gpu.ahead_of_time import (
    CAPABILITIES,
    CATALOGUE,
    FORMS,
    catalogue_kernels,
    check,
    empty_cache,
    form_kernels,
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = (*CATALOGUE, *FORMS)
    parser.add_argument("--ops", nargs="+", choices=names, default=names, metavar="OP")
    total = 0
    with empty_cache():
        for name in parser.parse_args().ops:
            find = form_kernels if name in FORMS else catalogue_kernels
            kernels = [kernel for dtype in DTYPES.values() for kernel in find(name, dtype)]
            binaries = [check(kernel, capability) for kernel in kernels for capability in CAPABILITIES]
            total += len(binaries)
            print(f"{name}: {len(binaries)} binaries", flush=True)
    print(f"Triton {triton.__version__} compiled {total} binaries.")


if __name__ == "__main__":
    main()

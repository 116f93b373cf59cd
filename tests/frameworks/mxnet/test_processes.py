"""What only a fresh process shows: starting with no compiler, forking, and exiting with work in the queue."""

import re

from tests.processes import ROOT, run_python


def test_without_a_compiler_built_in_operators_take_over(tmp_path):
    code = """
        import mxnet as mx
        import gradsmith as gs

        x = mx.nd.array([-2, 0.5])
        x.attach_grad()
        with mx.autograd.record():
            y = gs.mxnet.Layer(gs.ops.sign_ste)(x)
        y.backward()
        print(y.asnumpy().tolist(), x.grad.asnumpy().tolist(), gs.ops.sign_ste.explain(x))
    """
    printed = run_python(code, env={"CXX": "no-such-compiler", "XDG_CACHE_HOME": str(tmp_path)})
    assert printed.startswith("[-1.0, 1.0] [0.0, 1.0]")
    assert "no C++ compiler was found" in printed


def test_a_fork_and_the_exit_survive_queued_work():
    code = """
        import os
        import mxnet as mx
        import gradsmith as gs

        def queue():
            y = mx.nd.zeros(100_000)
            for kernels in (True, False) * 20:
                with gs.config(kernels=kernels), mx.autograd.record():
                    y = gs.ops.lower_bound(y, 0.5)
            return y

        queue()
        if (child := os.fork()) == 0:
            os._exit(int(queue().sum().asscalar() != 50_000))
        print(os.waitpid(child, 0)[1])
        queue()
    """
    assert run_python(code, timeout=60).split() == ["0"]


def test_the_example_trains_to_the_accuracy_of_the_pytorch_demo():
    printed = run_python("import binary_digits_mxnet as example; example.main()", cwd=ROOT / "examples")
    assert float(re.search(r"([\d.]+)%", printed)[1]) >= 97

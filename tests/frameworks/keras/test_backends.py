import keras

from tests.frameworks.keras import scenarios
from tests.processes import run_python

ELSEWHERE = """
import sys
# Neither backend may need TensorFlow.
sys.modules["tensorflow"] = None
from tests.frameworks.keras import scenarios
print(*scenarios.run_all(sys.argv[1]))
"""


def test_a_model_fits_on_each_backend_and_loads_on_the_others(tmp_path):
    assert keras.backend.backend() == "tensorflow"
    assert scenarios.run_all(tmp_path) == []
    # What torch loads from JAX is the pinned file.
    assert run_python(ELSEWHERE, tmp_path, env={"KERAS_BACKEND": "torch"}).split() == ["tensorflow"]
    assert run_python(ELSEWHERE, tmp_path, env={"KERAS_BACKEND": "jax"}).split() == ["tensorflow", "torch"]
    assert scenarios.load_others(tmp_path) == ["jax", "torch"]

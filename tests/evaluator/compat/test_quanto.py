"""optimum-quanto still has the private name that pplmeter.compat.quanto reads."""

from optimum.quanto import QuantizedModelForCausalLM

from helpers import tiny_models
from pplmeter.compat.quanto import unwrap_model


def test_wrapper_is_unwrapped_and_a_model_is_returned_unchanged():
    model = tiny_models.make_model()
    assert unwrap_model(QuantizedModelForCausalLM.quantize(model, "qint8")) is model
    assert unwrap_model(model) is model

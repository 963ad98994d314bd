"""The names of tensors appear in messages, so their text is fixed."""

from pytest_dlbench.checks import tensor_names as names


def test_a_path_leads_into_its_own_argument_only():
    argument = names.input_name(1)
    assert all(
        names.is_within(path, argument) for path in ("input 1", "input 1[0]", "input 1.keys")
    )
    assert not names.is_within("input 10", argument)


def test_variables_are_parameters_or_buffers():
    weight = names.variable_name("weight", trainable=True)
    keys = names.variable_name("input 1.keys", trainable=False)
    assert (weight, keys) == ("parameter weight", "buffer input 1.keys")
    assert names.is_parameter(weight)
    assert not names.is_buffer(weight)
    assert names.is_buffer(keys)
    assert names.is_argument_buffer(keys)
    assert not names.is_argument_buffer("buffer running_mean")


def test_a_write_gives_back_its_path():
    write = names.write_name("input 0")
    assert write == "input 0 afterwards"
    assert names.is_write(write)
    assert names.written_path(write) == names.written_path("input 0") == "input 0"


def test_gradients_and_updates():
    assert names.gradient_name("input 0") == "gradient of input 0"
    assert names.gradient_name("input 0", 2) == "second-order gradient of input 0"
    assert names.is_gradient_or_update(names.update_name("parameter weight"))
    assert not names.is_gradient_or_update("output[0]")

"""Builds and reads the names of tensors, which are keys in the check and words in its messages.

| Name | What it stands for |
|---|---|
| "input 0", "input cache.keys[1]" | An argument, or a tensor inside one. |
| "parameter weight", "buffer running_mean" | A variable of a module. |
| "output", "output[1]" | What the call returned. |
| "input 0 afterwards" | What an argument or a variable holds after the call. |
| "gradient of input 0" | A gradient. |
| "loss", "update of parameter weight" | What a training step computes. |
"""

OUTPUT = "output"
LOSS = "loss"
UPSTREAM = "upstream gradient"
ADDED_LOSS = "the loss that its layers add"

_INPUT = "input "
_PARAMETER = "parameter "
_BUFFER = "buffer "
_GRADIENT = "gradient of "
_UPDATE = "update of "
_AFTERWARDS = " afterwards"


def input_name(key: int | str) -> str:
    """The name of the argument at this position, or with this keyword."""
    return f"{_INPUT}{key}"


def is_within(path: str, name: str) -> bool:
    """Whether `path` is `name` or leads into it, as "input 1.keys[0]" leads into "input 1"."""
    return path == name or path.startswith((f"{name}[", f"{name}."))


def variable_name(native_name: str, trainable: bool) -> str:
    """The name of one of the kernel's variables, from the name that its framework gives it."""
    return (_PARAMETER if trainable else _BUFFER) + native_name


def reference_variable_name(native_name: str) -> str:
    """The name of a reference's variable that has no counterpart in the kernel."""
    return f"reference's {native_name}"


def is_parameter(name: str) -> bool:
    return name.startswith(_PARAMETER)


def is_buffer(name: str) -> bool:
    return name.startswith(_BUFFER)


def is_argument_buffer(name: str) -> bool:
    """Whether it is a buffer of a module that was passed as an argument."""
    return name.startswith(_BUFFER + _INPUT)


def is_output(name: str) -> bool:
    """Whether it is something that the call returned."""
    return name.startswith(OUTPUT)


def is_output_or_loss(name: str) -> bool:
    return name.startswith((OUTPUT, LOSS))


def write_name(path: str) -> str:
    """The name of what an argument or a variable holds after the call."""
    return path + _AFTERWARDS


def is_write(name: str) -> bool:
    """Whether `write_name` made this name."""
    return name.endswith(_AFTERWARDS)


def written_path(name: str) -> str:
    """The path that `write_name` was given. Any other name is returned as it is."""
    return name.removesuffix(_AFTERWARDS)


def gradient_name(source: str, order: int = 1) -> str:
    """`order` is 1 or 2."""
    if order == 1:
        return _GRADIENT + source
    return f"second-order {_GRADIENT}{source}"


def update_name(parameter: str) -> str:
    """The name of the change that a training step makes to a parameter."""
    return _UPDATE + parameter


def is_gradient_or_update(name: str) -> bool:
    """A second-order gradient does not count."""
    return name.startswith((_GRADIENT, _UPDATE))

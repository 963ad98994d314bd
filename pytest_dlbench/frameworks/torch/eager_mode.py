"""The base of the dispatch modes that the check runs eager code under."""

from torch.utils._python_dispatch import TorchDispatchMode


class EagerMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """A dispatch mode in which nothing compiles."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's guard against compiling in a mode takes seconds to import.

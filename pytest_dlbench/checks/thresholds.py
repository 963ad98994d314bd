"""The counts of elements at which the check changes its method. None changes a tolerance."""

# From this many, the timed values cost less on the device than on the host.
ON_DEVICE = 2**21
# Two arguments with this many rows stay there sooner.
LONG_SEQUENCE = 2**12
# Where even the least example has this many, blocks cost less than whole examples.
IN_BLOCKS = 2**20
# Above the timed size, every value is drawn up to this many. Beyond, a few rows may lie in zeros.
AMONG_ZEROS = 2**26
# An example of this many takes the host about a tenth of a second.
HOST_EXAMPLE = 2**18
# Beyond this many in its large weights, a model's are not copied, and their gradients are sketched.
LARGE_MODEL = 2**24
# From this many, a weight is large. A square one's sketch is then an eighth of it.
LARGE_WEIGHT = 2**12
# A piece's temporaries stay in a CPU's cache. A GPU needs more work than that for each launch.
PIECE_ON_CPU = 2**18
PIECE_ON_GPU = 2**24


def piece_size(device: str) -> int:
    """How many elements to work on at a time."""
    return PIECE_ON_CPU if device == "cpu" else PIECE_ON_GPU

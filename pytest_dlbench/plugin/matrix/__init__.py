"""Makes one test for each combination of framework, device, precision, phase and the other axes.

`plugin.py` has pytest's hooks. They take these steps, in order:

1. `parametrize.py` offers a test function every value that `axes.py` finds for its markers.
2. `variants.py` drops the combinations that make no sense, and notes why any other cannot run.
3. `selection.py` deselects what the command line does not ask for.
4. `unmet_options.py` refuses an option that no remaining test can honour.
"""

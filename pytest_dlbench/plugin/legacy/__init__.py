"""The pytest side of `pytest_dlbench.legacy`: runs the older suites' sweep files as tests."""

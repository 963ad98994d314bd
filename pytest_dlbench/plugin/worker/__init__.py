"""pytest in a worker process: the command that starts it, and the plugins that run inside it."""


def main() -> None:
    """A worker's entry point. The parent may be another release, so this path never changes."""
    from pytest_dlbench.plugin.worker.plugin import run_worker

    run_worker()

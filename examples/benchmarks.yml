# Copy to .github/workflows/. Each push to main saves a baseline, and pull requests are held to it.
name: benchmarks
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The baseline's commit is run again, so the clone has to have it.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -e ".[test]"
      # The latest history and baseline from main reach this fresh runner through the cache.
      - uses: actions/cache/restore@v4
        with:
          path: .benchmarks/dlbench
          key: dlbench-${{ github.run_id }}
          restore-keys: dlbench-
      - if: github.event_name == 'pull_request'
        run: pytest --benchmark-only --dl-compare main --dl-markdown "$GITHUB_STEP_SUMMARY"
      - if: github.event_name == 'push'
        run: pytest --benchmark-only --dl-save main
      - if: github.event_name == 'push'
        uses: actions/cache/save@v4
        with:
          path: .benchmarks/dlbench
          key: dlbench-${{ github.run_id }}

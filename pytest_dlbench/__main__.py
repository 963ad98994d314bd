from pytest_dlbench.cli import main

raise SystemExit(main())

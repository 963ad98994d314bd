"""What the run's file says of tests that have no time."""


def test_a_failed_benchmark_is_listed_however_it_asks_for_the_fixture(project):
    source = """
        @pytest.mark.dlbench(phases="forward")
        def test_ours(dlbench):
            dlbench(torch.sin, X, check=False)

        def test_argument(benchmark):
            raise ValueError("first\\nsecond")

        def test_late(request):
            request.getfixturevalue("benchmark")
            raise ValueError("late")

        def test_ordinary():
            raise ValueError("no benchmark")
    """
    project.run(source).assert_outcomes(passed=1, failed=3)
    assert project.history[0]["dlbench"]["untimed"] == [
        {
            "fullname": "test_it.py::test_argument",
            "outcome": "failed",
            "reason": "ValueError: first",
        },
        {"fullname": "test_it.py::test_late", "outcome": "failed", "reason": "ValueError: late"},
    ]

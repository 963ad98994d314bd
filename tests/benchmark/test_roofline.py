"""A result's share of its device's ceilings."""

from pytest_dlbench.benchmark import roofline


def test_the_share_is_of_the_nearer_ceiling():
    assert roofline.share(50, 100, 8, 10).bound == "memory"
    assert roofline.share(90, 100, 8, 10).share == 0.9
    assert roofline.share(None, None, None, None) is None


def test_work_that_cannot_have_been_done_is_flagged(project):
    outcome = project.run("""
        pytestmark = pytest.mark.dlbench(phases="forward")

        @pytest.mark.parametrize("flops", [1, 1e15])
        def test_it(dlbench, flops):
            dlbench(torch.sin, X, flops=flops)

        def test_copy(dlbench):
            assert dlbench.transfer("host_to_device", 1000).timing.bytes_per_second
        """)
    outcome.assert_outcomes(passed=3)
    honest, boastful, _ = (result["roofline"] for result in project.results.values())
    assert (honest["impossible"], boastful["impossible"]) == (False, True)
    assert outcome.stdout.str().count("FASTER THAN POSSIBLE") == 1

import pytest

from tests.monitor.site import STAIN, Site


@pytest.fixture
def site():
    """A watched camera with one confirmed defect."""
    with Site("out") as site:
        assert site.show(4, STAIN) == ["defect.new"]
        yield site

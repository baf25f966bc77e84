"""The viewports and URL schemes that the browser tests are parametrized over."""

import pytest

DESKTOP = {"width": 1280, "height": 800}
PHONE = {"width": 390, "height": 740}
EACH_VIEWPORT = pytest.mark.parametrize(
    "viewport", [DESKTOP, PHONE], ids=["desktop", "phone"]
)
EACH_SCHEME = pytest.mark.parametrize("base_url", ["file", "http"], indirect=True)

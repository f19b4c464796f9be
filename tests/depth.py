"""What `make test-deep` runs and `make test` leaves out."""

import os

import pytest

slow = pytest.mark.skipif(os.environ.get("HYPOTHESIS_PROFILE") != "deep", reason="runs in make test-deep")

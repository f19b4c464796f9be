"""What `make test-deep` runs and `make test` leaves out."""

import os

import pytest

IS_DEEP = os.environ.get("HYPOTHESIS_PROFILE") == "deep"
slow = pytest.mark.skipif(not IS_DEEP, reason="runs in make test-deep")

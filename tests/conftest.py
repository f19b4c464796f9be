import gc
import os

from hypothesis import HealthCheck, settings

_untimed = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow], "database": None}
settings.register_profile("quick", max_examples=15, derandomize=True, **_untimed)
settings.register_profile("deep", max_examples=1000, derandomize=False, **_untimed)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks the thousands of collected tests

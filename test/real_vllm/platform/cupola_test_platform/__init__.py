import os


def detect():
    return "cupola_test_platform.platform.PlainTorchPlatform" if os.environ.get("CUPOLA_TEST_PLATFORM") else None

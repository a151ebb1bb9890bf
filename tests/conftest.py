import gc
import os
import sys
import tempfile

import pytest

# Set before datasets is imported, so that tests and subprocesses never use the user's cache.
_cache_directory = tempfile.TemporaryDirectory(prefix="seqtag-tests-")
os.environ["HF_DATASETS_CACHE"] = _cache_directory.name
os.environ["HF_MODULES_CACHE"] = os.path.join(_cache_directory.name, "modules")
os.environ["HF_ASSETS_CACHE"] = os.path.join(_cache_directory.name, "assets")
os.environ["HF_DATASETS_DISABLE_PROGRESS_BARS"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def frozen_heap():
    """Trainer calls `gc.collect`, which would otherwise scan every imported library each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def sample():
    from helpers import SAMPLE_CORPUS

    from seqtag_dataset import load_dataset

    return load_dataset(SAMPLE_CORPUS, prompt="Label the entities:")


@pytest.fixture
def run_seqtag(capsys, monkeypatch):
    """A function that runs the CLI and returns its exit status or error message, and stdout."""
    from seqtag_dataset.cli.app import main

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["seqtag", *map(str, arguments)])
        monkeypatch.setattr("warnings.formatwarning", lambda *_, **__: "")
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, capsys.readouterr().out

    return run_command


def pytest_addoption(parser):
    parser.addoption(
        "--thorough", action="store_true", help="use every sentence of the real corpora"
    )
    parser.addoption(
        "--device", choices=["cpu", "cuda"], default="cpu", help="the device of the test models"
    )


def pytest_configure(config):
    # An environment variable, so that helper modules and subprocesses can read it.
    os.environ["SEQTAG_TEST_DEVICE"] = config.getoption("--device")


@pytest.fixture
def thorough(request):
    return request.config.getoption("--thorough")

import gc
import os
import shutil
from contextlib import contextmanager

import matplotlib
import pytest
import tiny
import torch
from playwright.sync_api import sync_playwright

import circutils as cu

matplotlib.use("Agg")
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # for kernels: test workers already fill the cores


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks the million objects that torch and transformers have made


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return tiny.tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(params=tiny.ARCHITECTURES)
def any_model(request, tokenizer):
    return cu.load_model(tiny.module(request.param, len(tokenizer)), tokenizer=tokenizer)


@pytest.fixture(params=[name for name in tiny.ARCHITECTURES if name not in tiny.WITHOUT_EDGES])
def edge_model(request, tokenizer):
    return cu.load_model(tiny.module(request.param, len(tokenizer)), tokenizer=tokenizer)


@pytest.fixture(params=[name for name in tiny.ARCHITECTURES if name not in tiny.WITHOUT_DECOMPOSITION])
def decomposable(request, tokenizer):
    return cu.load_model(tiny.module(request.param, len(tokenizer)), tokenizer=tokenizer)


@pytest.fixture
def model(tokenizer):
    return cu.load_model(tiny.module("llama", len(tokenizer)), tokenizer=tokenizer)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("models") / "tiny-llama"
    tiny.module("llama", len(tokenizer)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def download(name, **options):
    try:
        return cu.load_model(name, device="cpu", **options)
    except cu.InputError as error:
        if "cannot be reached" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def gpt2():
    return download("openai-community/gpt2")


@pytest.fixture(scope="session")
def distilgpt2():
    return download("distilbert/distilgpt2")


@pytest.fixture(scope="session")
def smollm():
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def public_data():
    if not os.environ.get("CIRCUTILS_DATA"):
        pytest.skip("needs the public data sets: point CIRCUTILS_DATA at a folder that holds them")


@pytest.fixture
def browse():
    """Opens a file in Chromium. The page may raise no error, ask for nothing else, and not overflow sideways."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")

    @contextmanager
    def opened(path, width, theme="light"):
        with sync_playwright() as driver:
            browser, faults = driver.chromium.launch(executable_path=program), []
            page = browser.new_page(
                viewport={"width": width, "height": 900}, color_scheme=theme, offline=True
            )
            page.on("pageerror", faults.append)
            page.on("request", lambda request: request.url.startswith("file:") or faults.append(request.url))
            page.goto(path.as_uri())
            yield page
            assert not faults and page.evaluate("document.documentElement.scrollWidth") <= width

    return opened

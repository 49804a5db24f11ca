"""Download what a grid needs, and check that the installation can run it."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import nbformat

from circutils.datasets import sources
from circutils.errors import InputError
from circutils.models import checkpoints
from circutils.running.kernel import execute

# The engine against the model's own forward pass, a figure, and the libraries that load only on first use.
_CHECK = """
import io, pathlib, platform
import ipywidgets, jupyterlab, peft, sacrebleu, sentencepiece, tokenizers, torch, transformer_lens, transformers
import circutils as cu

device = "cuda" if torch.cuda.is_available() else "cpu"
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
config = transformers.GPT2Config(vocab_size=3, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
module = transformers.GPT2LMHeadModel(config).to(device).eval()
lm = cu.load_model(module, tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=words))
pairs = [{"clean": "a b c", "corrupt": "a c c", "answer": " b", "distractor": " c"}]
cu.attribute_edges(lm, pairs)
cu.patch(lm, pairs).plot().figure.savefig(io.BytesIO())
for folder in folders:
    transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
where = torch.cuda.get_device_name() if device == "cuda" else f"the CPU ({platform.machine()})"
pathlib.Path("found").write_text(f"Python {platform.python_version()}, torch {torch.__version__}, on {where}", "utf-8")
"""


def fetch(models: list[str], data: bool) -> Iterator[tuple[str, bool, str]]:
    """For each model, the public data and the installation: its name, whether it is ready, and a remark."""
    folders: list[str] = []

    def model(name: str) -> str:
        folders.append(str((folder := checkpoints.download(name)).absolute()))
        return _size(list(folder.glob("*.*")))

    steps: dict[str, Callable[[], str]] = {name: partial(model, name) for name in models}
    if data:
        steps["public data"] = lambda: _size([sources.public(name) for name in sources.PUBLIC])
    steps["installation"] = lambda: check_installation(folders)
    for name, step in steps.items():
        try:
            yield name, True, step()
        except (
            Exception
        ) as error:  # a broken download raises whatever its HTTP library does; go on to the next
            yield (
                name,
                False,
                str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}",
            )


def check_installation(folders: list[str]) -> str:
    """Use a tiny random model, and read these checkpoints' tokenizers, in a kernel that is kept off the hub."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        notebook, log = Path(scratch, "check.ipynb"), Path(scratch, "log")
        cells = [nbformat.v4.new_code_cell("folders = []", metadata={"tags": ["parameters"]})]
        nbformat.write(nbformat.v4.new_notebook(cells=[*cells, nbformat.v4.new_code_cell(_CHECK)]), notebook)
        offline = {"HF_HUB_OFFLINE": "1"}
        ending = execute(
            notebook, notebook, log, {"folders": folders}, folder=Path(scratch), environment=offline
        )
        if ending.error:
            raise InputError(ending.error)
        return Path(scratch, "found").read_text(encoding="utf-8")


def _size(files: list[Path]) -> str:
    return f"{sum(path.stat().st_size for path in files) / 1e6:,.0f} MB"

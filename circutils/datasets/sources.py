"""Where each data file comes from."""

import os
from pathlib import Path

import pooch

from circutils.errors import InputError, unknown
from circutils.files import cache, digest, home

_GITHUB = "https://raw.githubusercontent.com"
_OCTOPACK = f"{_GITHUB}/bigcode-project/octopack/e17a8f6470264286bc6a52eb8263582083bf3bf6/evaluation/create/humaneval-x/data"
_BBH = f"{_GITHUB}/suzgunmirac/BIG-Bench-Hard/9ee07bd481feebf959a6b59d61ea57bdcf30964d"
PUBLIC = {
    "xlcost/all_languages_aligned.csv": (
        f"{_GITHUB}/dekunited/CodeSynapse/9b93228d4e925ccb566bdbb80fc2ea528a3505cb/data-processing/all_languages_aligned.csv",
        "eb89e0bec2624563f4a48edbd9c9380302d07883eb28fe9e299f5424f481f2ce",
    ),
    "humanevalpack/python/humanevalpack.jsonl": (
        f"{_OCTOPACK}/python/data/humanevalpack.jsonl",
        "b1376d72be4bd016a62ad043d9de3846edb8d63edf1222da802a31330c14c3a7",
    ),
    "humanevalpack/rust/humanevalpack.jsonl": (
        f"{_OCTOPACK}/rust/data/humanevalpack.jsonl",
        "01ece28eaf490d7af037ce53095083dacfd38022cf5b82662ccb78024dc269a1",
    ),
    "bbh/sports_understanding.json": (
        f"{_BBH}/bbh/sports_understanding.json",
        "63ca262858f6176864515cd8cf53cdaa40839ebecc155b726d77930855d167bf",
    ),
    "bbh/cot-prompts/sports_understanding.txt": (
        f"{_BBH}/cot-prompts/sports_understanding.txt",
        "2058a9bed717a6edb8ca2f815e88851436a4ee14c8b0d504ccf464865c6d0295",
    ),
    "paraconflict/factual_dataset.json": (
        f"{_GITHUB}/GaotangLi/JUICE/dbbc016b28cd91e516763cfc333106b17c1d1ecf/dataset/factual/factual_dataset.json",
        "3d25fe14f2592a5097f1d08f0e1b5a688099f7dfb0e3a165d542ba29bd95c8b4",
    ),
    "ioi/gpt2.csv": (
        f"{_GITHUB}/hannamw/eap-ig-faithfulness/d42fea6aa2c7acca39007c9c94923770669cb9ae/data/ioi/gpt2.csv",
        "a3de03844889e044569d90022f86f8af863319a28547d2f89ff11b9b6b33ea9b",
    ),
}


def starter(name: str) -> Path:
    """The path of a starter file, such as `syntax/tasks.csv`."""
    folder = home() / "data"
    if not (folder / name).is_file():
        raise unknown(
            "starter file", name, (path.relative_to(folder).as_posix() for path in folder.glob("*/*"))
        )
    return folder / name


def public(name: str) -> Path:
    """The path of a public file: under the folder `CIRCUTILS_DATA` if that is set, or else downloaded once."""
    url, checksum = PUBLIC[name]
    if folder := os.environ.get("CIRCUTILS_DATA"):
        path = Path(folder, name)
        if not path.is_file() or digest(path) != checksum:
            raise InputError(f"{path} is missing or altered: save {url} there, or unset CIRCUTILS_DATA.")
        return path
    try:
        return Path(pooch.retrieve(url, checksum, Path(name).name, cache() / Path(name).parent))
    except (OSError, ValueError):
        raise InputError(
            f"{url} could not be downloaded whole: check the connection, or save it as {name} in a folder "
            "and point CIRCUTILS_DATA there."
        ) from None

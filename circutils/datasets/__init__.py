"""The starter sets that come with circutils, and public sets that download on first use."""

from circutils.datasets.code import humaneval, humaneval_tasks, xlcost
from circutils.datasets.facts import paraconflict, read_facts, single_token_conflicts
from circutils.datasets.fewshot import few_shot_pairs
from circutils.datasets.ioi import ioi, mib_ioi
from circutils.datasets.labelled import emot, indonesian_wikipedia, nusax, sib200, xnli
from circutils.datasets.parsing import has_function
from circutils.datasets.pronouns import PRONOUNS, contracat, contrapro, lcpt, ntrex, pronoun_templates
from circutils.datasets.reasoning import addition, boolean, sports
from circutils.datasets.sources import starter
from circutils.datasets.tasks import TASKS, task

__all__ = [
    "PRONOUNS",
    "TASKS",
    "addition",
    "boolean",
    "contracat",
    "contrapro",
    "emot",
    "few_shot_pairs",
    "has_function",
    "humaneval",
    "humaneval_tasks",
    "indonesian_wikipedia",
    "ioi",
    "lcpt",
    "mib_ioi",
    "ntrex",
    "nusax",
    "paraconflict",
    "pronoun_templates",
    "read_facts",
    "sib200",
    "single_token_conflicts",
    "sports",
    "starter",
    "task",
    "xlcost",
    "xnli",
]

"""The starter sets that come with circutils, and public sets that download on first use."""

from circutils.datasets.code import humaneval, xlcost
from circutils.datasets.ioi import ioi
from circutils.datasets.sources import starter

__all__ = ["humaneval", "ioi", "starter", "xlcost"]

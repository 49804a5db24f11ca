"""Compare a learner's function with the right one, and with the mistakes that learners make, on several cases."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from torch import Tensor

from circutils.errors import users_line

Answer = Callable[..., Any]
_TOLERANCE = 1e-3  # GPT-2's logits are near −100, where float32 leaves about four decimals


class WrongAnswer(AssertionError):
    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback through the check."""
        return [f"Not yet. {self}"]


def same(by_hand: Any, by_circutils: Any) -> None:
    """Confirm that two ways of computing something agree."""
    a, b = numbers(by_hand), numbers(by_circutils)
    if not _close(a, b):
        raise WrongAnswer(f"The results differ: {_shown(a)} against {_shown(b)}. Do the checks above pass?")
    print(f"Same answer. The largest difference is {np.abs(a - b).max():.1g}.")


def numbers(value: Any) -> np.ndarray:
    if value is None:
        raise WrongAnswer("Your function returned None: end it with `return`.")
    if isinstance(value, list | tuple):
        parts = [numbers(item) for item in value]
        if len({part.shape for part in parts}) > 1:
            raise WrongAnswer(f"The parts of your result differ in shape: {[p.shape for p in parts]}.")
        return np.array(parts).squeeze()
    return np.asarray(value.detach().cpu() if isinstance(value, Tensor) else value, dtype=float).squeeze()


def _close(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and np.allclose(a, b, rtol=_TOLERANCE, atol=_TOLERANCE)


def _shown(values: np.ndarray) -> str:
    return np.array2string(values.ravel(), precision=3, threshold=6, edgeitems=2, suppress_small=True)


def attempt(answer: Answer, *arguments: Any) -> Any:
    """Call the learner's function. Its errors show their own line, and nothing of the check."""
    try:
        return answer(*arguments)
    except NotImplementedError:
        raise WrongAnswer("Write your answer in place of the line with `raise`.") from None
    except WrongAnswer:
        raise
    except Exception as error:
        hint = " Check the order of the axes." * isinstance(error, IndexError)
        raise WrongAnswer(
            "\n".join([f"{type(error).__name__}: {error}.{hint}", *users_line(error)])
        ) from None


def judge(
    answer: Answer,
    cases: Sequence[tuple[Any, ...]],
    right: Answer,
    advice: str,
    mistakes: Mapping[str, Answer],
) -> None:
    """Accept an answer that is `right` in every case. Otherwise name the mistake that it always matches, or give `advice`."""

    def results(function: Answer) -> list[np.ndarray]:
        return [numbers(attempt(function, *deepcopy(case))) for case in cases]

    found, expected = results(answer), results(right)
    wrong = [(own, other) for own, other in zip(found, expected, strict=True) if not _close(own, other)]
    if not wrong:
        print("Correct.")
        return
    general = {
        "The sign is reversed: see the order of the subtraction.": lambda *case: -numbers(right(*case)),
        "The sign is lost, and it matters: take no absolute value.": lambda *case: abs(numbers(right(*case))),
    }
    for message, mistake in {**mistakes, **general}.items():
        if all(map(_close, found, results(mistake), strict=True)):
            raise WrongAnswer(message)
    own, other = wrong[0]
    if own.shape != other.shape:
        raise WrongAnswer(f"Your result has the shape {own.shape}, where {other.shape} is expected. {advice}")
    raise WrongAnswer(f"In one case you have {_shown(own)}, where {_shown(other)} is expected. {advice}")

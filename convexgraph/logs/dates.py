"""Cells of dates or clock times as seconds."""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_DAYS = ("%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d-%m-%y", "%m-%d-%y", "%d-%b-%y", "%d %b %y")
_CLOCKS = ("", "%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p")
_DURATION = re.compile(r"\d+:\d\d:\d\d(\.\d+)?")
_COMPACT = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d{4}|\d{6})?")


def is_compact_date(cell: str) -> bool:
    """Whether these digits spell a date, as 20240131 and 202401311200 do."""
    return bool(_COMPACT.fullmatch(cell))


def seconds(cells: Sequence[str], date_format: str | None, place: Callable[[int], str]) -> Any:
    """Seconds since the first cell. If the dates can be read in two ways, both must agree on that.

    Args:
        date_format: as for `strptime`, or None to find it.
        place: describes a cell in an error, given its index.
    """
    import pandas as pd

    texts = pd.Series(cells, dtype=object)
    if date_format is None:
        texts = texts.str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True)
    readings, reached = {}, 0
    for spelling in [date_format] if date_format else _spellings(texts[0]):
        moments = _read(texts, spelling)
        if moments.isna().any():
            reached = max(reached, int(moments.isna().argmax()))
        else:
            readings[spelling] = (moments - moments[0]).dt.total_seconds().to_numpy()
    if not readings:
        raise ValueError(
            f"{place(reached)}, which is no time{' like those above it' if reached else ''}: "
            'mend it, or state the spelling, as in date_format="%d/%m/%Y %H:%M" (--date-format)'
        )
    (spelling, first), *others = readings.items()
    for other, second in others:
        if not np.array_equal(first, second):
            raise ValueError(
                f"{place(int((first != second).argmax()))}, where day and month could be either "
                f'way round: state date_format="{spelling}" or "{other}" (--date-format)'
            )
    return first


def _read(texts: Any, spelling: str) -> Any:
    import pandas as pd

    if spelling == "duration":
        return pd.to_timedelta(texts.where(texts.str.fullmatch(_DURATION)), errors="coerce")
    moments = pd.to_datetime(texts, format=spelling, errors="coerce", utc=True)
    # Spreadsheets leave out a midnight, and seconds or their fractions where those are zero.
    day = re.split(r"[ ,T]+%[HI]", spelling)[0]
    for clock in _CLOCKS if spelling != "ISO8601" and day[:2] not in ("%H", "%I") else ():
        if (left := moments.isna()).any():
            other = f"{day} {clock}".strip()
            moments = moments.fillna(
                pd.to_datetime(texts[left], format=other, errors="coerce", utc=True)
            )
    return moments


def _spellings(cell: str) -> list[str]:
    """The formats that the first cell fits."""
    import pandas as pd
    from pandas.tseries.api import guess_datetime_format

    if re.match(r"\d{4}-\d\d-\d\d", cell) and not re.search("[a-z]{2}", cell, re.IGNORECASE):
        return ["ISO8601"]
    if _DURATION.fullmatch(cell):
        return ["duration"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # it warns where only one order fits
        guesses = [guess_datetime_format(cell, dayfirst=order) for order in (True, False)]
    days = ("", *_DAYS, *(day.replace("%y", "%Y") for day in _DAYS), "%Y-%m-%d", "%Y/%m/%d")
    usual = [f"{day} {clock}".strip() for day in days for clock in _CLOCKS]
    # Nobody writes the day between year and month, or the month first with points.
    return [
        spelling
        for spelling in dict.fromkeys(guesses + usual)
        if spelling
        and not re.match(r"%Y.?%d|%m\.", spelling)
        and not pd.isna(pd.to_datetime(cell, format=spelling, errors="coerce", utc=True))
    ]

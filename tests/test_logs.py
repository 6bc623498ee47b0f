"""Reading logs: files as people save them, uneven times, and gaps."""

from datetime import datetime, timedelta

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import convexgraph as cg

START = datetime(2024, 1, 31, 23, 58)
ROWS = [(20.5, 0.0), (21.25, 1500.0), (-3.125, 40.5), (1234.5, 7.0), (22.0, 1.0)]


@pytest.fixture
def read(tmp_path):
    def reader(*texts, sensors="T", controls="Q", **options):
        paths = [tmp_path / f"{index}.csv" for index in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text.encode())
        return cg.read_log(paths, sensors, controls, **options)

    return reader


def table(stamp=lambda moment: (moment - START).seconds, number=str, header="Time,T,Q", mark=","):
    moments = (START + timedelta(minutes=minute) for minute in range(len(ROWS)))
    rows = [[str(stamp(t)), *map(number, row)] for t, row in zip(moments, ROWS, strict=True)]
    return "\n".join([header.replace(",", mark), *map(mark.join, rows), ""])


def dated(spelling):
    return table(lambda moment: f'"{moment:{spelling}}"')


def german(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


CLEAN = table()
SPELLINGS = {
    "clean": CLEAN,
    "semicolons": table(number=german, mark=";"),
    "semicolons and points": table(mark=";"),
    "quoted commas": table(number=lambda value: f'"{german(value)}"'),
    "thousands": table(number=lambda value: f'"{value:,}"'),
    "tabs": table(mark="\t"),
    "spaces": table(mark="   "),
    "spaces after commas": table(mark=", "),
    "exponents": table(number="{:.6E}".format),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title": "Rig 2, T and Q\n\nT,limit\n" + CLEAN,
    "case and units": table(header="TIME (s),t [°C],q (W)"),
    "row of units": table(header="Time,T,Q\ns,°C,W"),
    "row of dashes": table(header="Time,T,Q\n,-,-"),
    "empty rows": CLEAN.replace("\n", "\n,,\n\n"),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "newest first": "\n".join([CLEAN.split()[0], *CLEAN.split()[:0:-1]]),
    "repeats": CLEAN + "Time,T,Q\n" + CLEAN.split()[-1],
    "no last control": CLEAN.removesuffix("1.0\n"),
    "date and time": table("{:%d.%m.%Y,%H:%M}".format, header="Date,Time,T,Q"),
    "no midnight": dated("%d.%m.%Y %H:%M").replace(" 00:00", ""),
    "clock": table(lambda moment: moment - START),
    "summer time": dated("%FT%T+01:00").replace("00:02:00+01", "01:02:00+02"),
} | {
    spelling: dated(spelling)
    for spelling in (
        *("%F %T", "%FT%T.%fZ", "%d/%m/%Y %H:%M", "%m/%d/%y %I:%M %p", "%Y/%m/%d %H:%M"),
        *("%d %b %Y %H:%M", "%b %d, %Y %H:%M:%S", "%Y%m%d%H%M"),
    )
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_log_is_read_as_people_save_it(name, read):
    log = read(SPELLINGS[name])
    assert log.states[:, 0].tolist() == [reading for reading, _ in ROWS[1:]]
    assert log.controls[:, 0].tolist() == [control for _, control in ROWS[:-1]]
    assert (log.times.tolist(), log.schema.step) == ([60, 120, 180, 240], 60)


def test_columns_by_number_and_controls_that_act_before_their_row(read):
    bare = CLEAN.split("\n", 1)[1]
    log = read("Rig 2\n" + bare, sensors=2, controls=[3], time=1, controls_act="before")
    assert log.values.tolist() == [list(row) for row in ROWS]
    assert log.schema.names == ("column 2", "column 3")
    assert read(CLEAN, sensors="2", controls="3").schema == read(CLEAN).schema
    assert read(bare, sensors=(), controls=(), like=log).values.equal(log.values)


@pytest.mark.parametrize(
    ("text", "message", "cure"),
    [
        ("T;Q\n1,234;5\n2,345;6", "line 2, column 'T' has '1,234', where", {"decimal": ","}),
        ("T;Q\n1.234;5\n2.345;6", "line 2, column 'T' has '1.234', where", {"decimal": "."}),
        (
            "date,T,Q\n01/02/2024,1,5\n02/02/2024,2.345,6",
            "line 3, column 'date' has '02/02/2024', where day and month",
            {"date_format": "%d/%m/%Y"},
        ),
    ],
)
def test_an_ambiguous_file_needs_an_option(text, message, cure, read):
    with pytest.raises(ValueError, match=message):
        read(text)
    assert read(text, **cure).values.tolist() == [[2.345, 5]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("T,Q\n", "no rows of values"),
        ("a,b\n1,2", "no header with the columns T, Q"),
        ("T,P\n1,2", "no columns called 'Q': name one of 'T', 'P'"),
        ("T,t,Q\n1,2,3", "2 columns called 'T'"),
        ("T,Q\n1,2\n\n3.5,ERR", "line 4, column 'Q' has 'ERR'"),
        ("T,Q\n1,2\ninf,3", "line 3, column 'T' has 'inf'"),
        ("T;Q\n1,5;2\n2.5;3", "line 3, column 'T' has '2.5'"),
        ("T,Q\n1,5,2", "line 2 has more cells"),
        ("T,Q\n1,2\n3", "line 3 ends before the column 'Q'"),
        ("T,Q\n1,\n2,", "line 2, column 'Q' is empty, as are all"),
        ("time,T,Q\n0,1,2\n,1,2", "line 3, column 'time' is empty"),
        ("time,T,Q\n0,1,2\n2,1,2\n1,1,2", "line 4, column 'time' is earlier than line 3"),
        ("time,T,Q\n0,1,2\n1,1,2\n1,5,2", "line 4, column 'time' repeats the time of line 3"),
        ("time,T,Q\n2024-01-01,1,2\n2024-02-30,1,2", "line 3, column 'time' has '2024-02-30'"),
    ],
)
def test_a_bad_log_names_the_cause(text, message, read):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize("seed", range(5))
def test_resampling_keeps_a_ramp_and_the_integral_of_the_controls(seed, read):
    rng = np.random.default_rng(seed)
    times, controls = rng.uniform(0.2, 1.8, 80).cumsum(), rng.uniform(0, 9, 80)
    text = "time,T,Q,C\n" + "".join(
        f"{t},{3 * t},{u},0.1\n" for t, u in zip(times, controls, strict=True)
    )
    log = read(text, controls="Q,C", step=(step := rng.uniform(0.6, 3)))
    assert_close(log.states[:, 0], 3 * log.times)
    assert log.times[-1] == times[-1]
    energy = np.interp(log.times, times, np.append(0, (controls[:-1] * np.diff(times)).cumsum()))
    assert_close(log.controls[1:, 0], torch.tensor(np.diff(energy) / step))
    assert (log.controls[:, 1] == 0.1).all()


def test_short_holes_are_filled_and_long_gaps_are_never_bridged(read):
    times = [*range(10), *range(12, 20), *range(50, 80)]
    rows = (f"{t},{'' if t == 3 or 60 <= t < 66 else t},{'NA' if t == 5 else t}\n" for t in times)
    log = read(text := "time,T,Q\n" + "".join(rows))
    assert [log.states[a:b, 0].tolist() for a, b in log.runs] == [
        list(range(*ends)) for ends in ((1, 20), (51, 60), (67, 80))
    ]
    assert log.controls[3:13, 0].tolist() == [3, 4, 4, 6, 7, 8, 9, 9, 9, 12]
    assert "line 5, column 'T' is empty. Of its 7 empty cells, 1 were filled" in log.notes[0]
    assert "line 20 follows a gap" in log.notes[2]
    assert [log.history(t).steps for t in (19, 20, -1, None)] == [19, 1, 12, 13]
    assert log.history(22).states[:, 0].tolist() == [51, 52, 53]
    assert read(text, text).starts == (0, 19, 28, 41, 60, 69)
    for ending, cause in (("99,1,1", "less than a step after a gap"), ("80,,1", "no value of 'T'")):
        with pytest.raises(ValueError, match=cause):
            read(text + ending).history()
    with pytest.raises(ValueError, match=r"spacing is 1 in .* 60 in"):
        read(text, CLEAN)
    with pytest.raises(ValueError, match="over 100,000,000 values"):
        read(text, step=1e-8, max_gap=5)


def test_positions_are_matched_by_name(read, tmp_path):
    log, path = read("A,B,Q\n1,2,3\n4,5,6", sensors="A,B"), tmp_path / "places.csv"
    path.write_text("Name;X;Y\nq;0;0,5\nB;1;2\nspare;9;9\nA;3;4\n")
    layout = cg.load_layout(path, log)
    assert (layout.sensors.tolist(), layout.actuators.tolist()) == ([[3, 4], [1, 2]], [[0, 0.5]])
    assert log.recordings(layout)[0].states.tolist() == [[4, 5]]
    path.write_text("name,x,y\nA,0,0\nQ,1,1")
    with pytest.raises(ValueError, match="no rows with the name 'B'"):
        cg.load_layout(path, log)

"""The choice between two ways to run a program, on invented times."""

import time

import pytest

from metalsafe.fallbacks.running.contest import SHARE, Contest, Estimate
from metalsafe.system.store import Store

CLOSE = {"CPU": Estimate(0, 0.012), "GPU": Estimate(0.001, 0.009)}
COMPILING = 0.05


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "root" / "store")


def play(store, truth, calls, estimates=CLOSE, slowdown=lambda spent, side: 1):
    """One process. Gives each call's turn, and the time spent."""
    contest, turns, spent = Contest(estimates, store, lambda: "program", steady=True), [], 0.0
    for _ in range(calls):
        turns.append(turn := contest.turn({}))
        if turn.side not in contest.compiling:
            contest.compiling[turn.side] = COMPILING
            spent += COMPILING
        spent += (seconds := truth[turn.side] * slowdown(spent, turn.side))
        if turn.timed:
            contest.add(turn.side, seconds)
    return turns, spent


def test_a_clear_estimate_for_the_cpu_decides_at_once_and_stores_nothing(store):
    turns, _ = play(store, {"CPU": 1}, 1, {"CPU": Estimate(1e-5, 1e-5), "GPU": Estimate(1e-3, 0)})
    assert turns[0].final and turns[0].side == "CPU" and not store.folder.exists()


def test_a_clear_estimate_for_the_gpu_is_checked_by_one_call(store):
    clear = {"CPU": Estimate(0, 1), "GPU": Estimate(0, 0.01)}
    turns, _ = play(store, {"GPU": 0.012}, 2, clear)
    assert [(turn.side, turn.final) for turn in turns] == [("GPU", False), ("GPU", True)]


def test_a_gpu_that_breaks_a_clear_estimate_loses_the_program(store):
    clear = {"CPU": Estimate(0, 0.1), "GPU": Estimate(0, 0.001)}
    turns, _ = play(store, {"CPU": 0.1, "GPU": 0.5}, 1000, clear)
    assert turns[-1].final and turns[-1].side == "CPU"


@pytest.mark.parametrize("truth", [{"CPU": 0.02, "GPU": 0.01}, {"CPU": 0.01, "GPU": 0.02}, {"CPU": 0.01, "GPU": 0.011}])
def test_a_close_estimate_is_settled_cheaply_and_for_later_runs(store, truth):
    turns, spent = play(store, truth, 500)
    best = min(truth, key=truth.get)
    assert turns[-1].final and turns[-1].side == best
    assert spent < 1.1 * 500 * truth[best]
    assert all(turn.final and turn.side == best for turn in play(store, truth, 500)[0])


def test_a_second_program_is_compiled_only_once_the_time_spent_pays_for_it(store):
    turns, _ = play(store, {"CPU": 0.01, "GPU": 0.01}, 200)
    assert [turn.side for turn in turns].index("CPU") * 0.01 * SHARE >= COMPILING


def test_a_short_run_is_repeated_unmeasured_and_a_long_one_takes_the_question_up_again(store):
    truth = {"CPU": 0.005, "GPU": 0.01}
    play(store, truth, 7)
    assert {(turn.side, turn.timed) for turn in play(store, truth, 7)[0]} == {("GPU", False)}
    assert play(store, truth, 500)[0][-1].side == "CPU"


def test_a_busy_moment_does_not_decide(store):
    def busy(spent, side):
        return 5 if side == "GPU" and spent < 1 else 1

    turns, _ = play(store, {"CPU": 0.015, "GPU": 0.01}, 1000, slowdown=busy)
    assert turns[-1].final and turns[-1].side == "GPU"


def test_a_whole_busy_run_is_put_right_the_next_day(store, monkeypatch):
    truth = {"CPU": 0.015, "GPU": 0.01}
    assert play(store, truth, 1000, slowdown=lambda _, side: 5 if side == "GPU" else 1)[0][-1].side == "CPU"
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 90_000)
    assert play(store, truth, 1000)[0][-1].side == "GPU"
    monkeypatch.setattr(time, "time", lambda: now + 1e8)
    assert play(store, truth, 1)[0][0].final


def test_where_the_arguments_are_can_decide(store):
    contest = Contest(CLOSE, store, lambda: "program", steady=True)
    assert contest.peek({"GPU": 0.5}) == ("CPU", False, True)
    assert contest.peek({"CPU": 0.5}).side == "GPU"


@pytest.mark.parametrize("text", ["", '{"version": 1}', '{"version": 1, "seconds": {"GPU": -1}, "units": 1}'])
def test_a_damaged_record_gives_a_warning_and_a_new_contest(store, text):
    store.write_text("choices", "program.json", text)
    with pytest.warns(RuntimeWarning, match="cannot read"):
        assert play(store, {"CPU": 0.005, "GPU": 0.01}, 500)[0][-1].side == "CPU"

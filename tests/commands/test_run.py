"""`metalsafe run`: modules, child processes and their reports, and the comparison with the CPU."""

import json
import os
import venv
from pathlib import Path

import jax
import pytest
from support.children import ON_A_MAC, metalsafe_command, needs_emulator, python, run_on_gpu, write_script

import metalsafe
from metalsafe.commands.comparing import summary

IS_ON = "import jax, sys; print(getattr(sys.modules.get('metalsafe.dispatch.hook'), '_enabled', False))"


@pytest.mark.parametrize(("options", "is_on"), [([], True), (["--plain"], False)])
def test_a_module_gets_its_arguments_and_gives_its_status(tmp_path, options, is_on):
    (tmp_path / "tool").mkdir()
    write_script(tmp_path / "tool", f"{IS_ON}; print(sys.argv[1:]); sys.exit(7)", "__main__.py")
    run = metalsafe_command("run", *options, "-m", "tool", "-m", "--plain", "a b", cwd=tmp_path)
    assert (run.stdout, run.returncode) == (f"{is_on}\n['-m', '--plain', 'a b']\n", 7), run.stderr


def test_children_are_covered_with_no_pth_file_and_keep_their_own_sitecustomize(tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)  # with no .pth file, as if all were hidden
    (tmp_path / "theirs").mkdir()
    write_script(tmp_path / "theirs", "print('theirs', flush=True)", "sitecustomize.py")
    child = f"import subprocess; sys.stdout.flush(); subprocess.run([sys.executable, '-c', {IS_ON!r}], cwd='theirs')"
    script = write_script(tmp_path, f"{IS_ON}; {child}")
    start = f"import sys; sys.path.append({str(Path(metalsafe.__file__).parents[1])!r})"
    start += "; from metalsafe.commands.cli import main; main(sys.argv[1:])"
    paths = os.pathsep.join([str(tmp_path / "theirs"), str(Path(jax.__file__).parents[1])])
    run = python("-c", start, "run", script, cwd=tmp_path, executable=tmp_path / "venv/bin/python", PYTHONPATH=paths)
    assert run.stdout.split() == ["theirs", "True", "theirs", "True"], run.stderr


@pytest.mark.skipif(ON_A_MAC, reason="macOS cannot use Metal after a fork")
def test_each_kind_of_worker_writes_a_report_of_its_own(tmp_path):
    script = write_script(
        tmp_path,
        """
        import multiprocessing, os, signal, subprocess, sys
        import jax

        def work(killed):
            jax.lax.population_count(7)
            print(os.getpid(), flush=True)
            if killed:
                os.kill(os.getpid(), signal.SIGTERM)  # as a pool does

        if __name__ == "__main__":
            for killed in (False, True):
                worker = multiprocessing.get_context("fork").Process(target=work, args=[killed])
                worker.start()
                worker.join()
            subprocess.run([sys.executable, "-c", "import script; script.work(False)"])
        """,
    )
    run = run_on_gpu(script, cwd=tmp_path, METALSAFE_REPORT="out/run.json")
    programs = {path.name: json.loads(path.read_text())["programs"] for path in (tmp_path / "out").iterdir()}
    assert len(run.stdout.split()) == 3, run.stderr
    assert programs == {"run.json": 0} | {f"run.{pid}.json": 1 for pid in run.stdout.split()}


@needs_emulator
def test_compare_runs_the_script_on_both_and_disowns_a_stand_ins_times(tmp_path):
    script = write_script(tmp_path, "import jax, sys; print(jax.default_backend(), jax.lax.neg(1), sys.argv[1:])")
    run = metalsafe_command("run", "--emulate", "--compare", script, "-x", cwd=tmp_path, METALSAFE_REPORT="my.json")
    assert run.stdout.splitlines()[:2] == ["cpu -1 ['-x']", "METAL -1 ['-x']"], run.stderr
    assert all(words in run.stdout for words in ("On the CPU alone", "Under metalsafe", "times mean nothing"))
    assert json.loads((tmp_path / "my.json").read_text())["programs"] == 1


def test_compare_stops_at_a_script_that_fails(tmp_path):
    run = metalsafe_command("run", "--compare", write_script(tmp_path, "print('ran'); exit(5)"), cwd=tmp_path)
    assert (run.stdout, run.returncode) == ("ran\n", 5)
    assert "it failed on the CPU alone" in run.stderr


def test_the_summary_ranks_programs_by_the_time_saved_in_all_their_calls():
    def choice(name, device, calls, **seconds):
        place = {"filename": "/project/fit.py", "lineno": 3}
        return {"name": name, "device": device, "basis": "measured", "seconds": seconds, "calls": calls, **place}

    choices = [
        choice("once", "GPU", 1, GPU=1.0, CPU=3.0),
        choice("often", "split", 100, split=0.1, CPU=0.2, GPU=9.0),
        choice("small", "CPU", 500, GPU=0.1, CPU=0.001),
        choice("unknown", "GPU", 1, GPU=0.1),
    ]
    text = summary(20.0, 8.0, choices, None)
    assert [line.split()[0] for line in text.splitlines() if "fit.py:3" in line] == ["often", "once"]
    assert "0.40 of the CPU's time" in text and "mean nothing" not in text
    assert "No program" in summary(1.0, 1.0, choices[2:], None)

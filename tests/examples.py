"""Runs the example programs as a user would: examples.py DIRECTORY"""

import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

PROGRAMS = Path(sys.argv.pop(1))
MPIRUN = Path(__file__).resolve().parents[1] / "scripts/mpirun.sh"


def run(program, *arguments, ranks=0):
    launcher = [MPIRUN, "-n", ranks] if ranks else []
    command = [str(word) for word in [*launcher, PROGRAMS / program, *arguments]]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def output(*arguments, **options):
    result = run(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


class Examples(unittest.TestCase):
    def test_the_norm_is_the_same_on_any_number_of_ranks(self):
        rows = [line.split() for line in output("same_norm").splitlines()[1:]]
        self.assertEqual(len({row[1] for row in rows}), 1)
        self.assertEqual(len({row[2] for row in rows}), 4)

    def test_the_existing_trainer_learns_alike_on_every_back_end(self):
        threads = output("existing_trainer", "--steps", 60, "--ranks", 3)
        losses = [float(loss) for loss in re.findall(r"loss (\S+)", threads)]
        self.assertLess(losses[-1], 0.7 * losses[0])
        self.assertRegex(threads, r"scale 0\.")
        for backend in ("mpi", "gloo"):
            self.assertEqual(output("existing_trainer", "--steps", 60, "--backend", backend, ranks=3), threads)

    def test_bad_input_gets_a_clear_message(self):
        with tempfile.TemporaryDirectory() as directory:
            empty, short = Path(directory, "empty"), Path(directory, "short")
            empty.touch()
            short.write_text("abc")
            for program in ("existing_trainer",):
                for arguments, message in [
                    (["--text", Path(directory, "missing")], "cannot read"),
                    (["--text", directory], "cannot read"),
                    (["--text", empty], "is empty"),
                    (["--text", short], "too short"),
                    (["--steps", "ten"], "whole number"),
                    (["--backend", "gloo"], "no launcher"),
                ]:
                    result = run(program, *arguments)
                    self.assertEqual(result.returncode, 1)
                    self.assertIn(message, result.stderr)


unittest.main()

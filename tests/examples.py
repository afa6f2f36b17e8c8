"""Runs the example programs as a user would: examples.py DIRECTORY [TEST]"""

import json
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from interop import tiny_llama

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
        # The default text is the docs, so with it an edit there would decide whether a reported step is clipped.
        text = Path(self.enterContext(tempfile.TemporaryDirectory()), "text")
        text.write_text("to be or not to be, that is the question. " * 20)
        command = ["existing_trainer", "--text", text, "--steps", 60]
        threads = output(*command, "--ranks", 3)
        losses = [float(loss) for loss in re.findall(r"loss (\S+)", threads)]
        self.assertLess(losses[-1], 0.7 * losses[0])
        self.assertRegex(threads, r"scale 0\.")
        for backend in ("mpi", "gloo"):
            self.assertEqual(output(*command, "--backend", backend, ranks=3), threads)

    def test_the_existing_trainer_has_the_same_weights_on_any_number_of_ranks(self):
        def last_line(steps, ranks):
            return output("existing_trainer", "--steps", steps, "--ranks", ranks).splitlines()[-1]

        hashes = {last_line(20, ranks) for ranks in (1, 2, 3, 4)}
        self.assertEqual(len(hashes), 1)
        self.assertNotIn(last_line(21, 1), hashes)

    def test_an_adaptive_clip_recovers_from_a_poisoned_batch(self):
        text = Path(self.enterContext(tempfile.TemporaryDirectory()), "text")
        text.write_text(" ".join(f"{n} squared is {n * n}, or {n * n:x} in hex." for n in range(300)))

        def last_loss(*flags):
            return float(
                re.findall(r"loss (\S+)", output("existing_trainer", "--text", text, "--steps", 200, *flags))[-1]
            )

        clean = last_loss("--clip", "none")
        harm = last_loss("--clip", "none", "--poison", 30) - clean
        self.assertGreater(harm, 0.05)
        for clip in ("zclip", "adagc"):
            self.assertLess(last_loss("--clip", clip, "--poison", 30) - clean, harm / 3)
        self.assertIn("--clip needs", run("existing_trainer", "--clip", "other").stderr)

    def test_the_existing_trainer_resumes_on_other_ranks_with_the_same_bytes(self):
        def train(steps, ranks, *flags):
            return output("existing_trainer", "--steps", steps, "--ranks", ranks, *flags)

        def files(folder):
            return {path.name: path.read_bytes() for path in folder.iterdir()}

        with tempfile.TemporaryDirectory() as directory:
            stopped, whole = Path(directory, "stopped"), Path(directory, "whole")
            train(7, 4, "--save", stopped)
            halfway = files(stopped)
            resumed = train(15, 3, "--resume", stopped, "--save", stopped)
            uninterrupted = train(15, 1, "--save", whole)
            self.assertEqual(list(files(whole)), ["model.safetensors"])
            self.assertTrue(files(stopped) == files(whole) != halfway)
            # Starting over would give the same files too, but it would report step 1.
            self.assertEqual(resumed.splitlines(), uninterrupted.splitlines()[1:])

            for arguments, message in [
                (["--resume", whole, "--steps", 14], "is at step 15"),
                (["--resume", directory], "holds no checkpoint"),
                (["--save", ""], "usage"),
            ]:
                result = run("existing_trainer", *arguments)
                self.assertEqual(result.returncode, 1)
                self.assertIn(message, result.stderr)

    def test_eigen(self):
        self.assertEqual(output("eigen"), "norm 5, then w 0.5 and bias 0.5\n")

    def test_the_c_trainer_resumes_on_any_number_of_ranks(self):
        whole = output("c_trainer", "300", ranks=1)
        self.assertRegex(whole, r"after 300 steps: slope 3.000 \(.*\), intercept 1.000 \(.*\)\n$")
        with tempfile.TemporaryDirectory() as directory:
            folder = Path(directory, "run")
            output("c_trainer", "20", folder, ranks=3)
            self.assertEqual(output("c_trainer", "300", folder, ranks=2), "resumed after 20 steps\n" + whole)

    def test_bad_input_gets_a_clear_message(self):
        with tempfile.TemporaryDirectory() as directory:
            empty, short = Path(directory, "empty"), Path(directory, "short")
            empty.touch()
            short.write_text("abc")
            for program in ("existing_trainer", "train_transformer"):
                for arguments, message in [
                    (["--text", Path(directory, "missing")], "cannot read"),
                    (["--text", directory], "cannot read"),
                    (["--text", empty], "is empty"),
                    (["--text", short], "too short"),
                    (["--steps", "ten"], "whole number"),
                    (["--steps"], "is missing an argument"),
                    (["--text", "--steps", 1], "--text needs a value"),
                    (["--step", 1], "does not exist"),
                    (["ten"], "belongs to no flag"),
                    (["--backend", "gloo"], "no launcher"),
                ]:
                    result = run(program, *arguments)
                    self.assertEqual(result.returncode, 1)
                    self.assertIn(message, result.stderr)
                self.assertIn("--backend", output(program, "--help"))


def figures(*flags, **options):
    """The loss and the gradient's norm of each step, and then the first batch's loss."""
    printed = output("train_transformer", *flags, **options)
    return [float(x) for x in re.findall(r"(?:^step \d+ loss|grad_norm|is now) (\S+)", printed, re.M)]


class LlamaCase(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def assert_close(self, actual, expected, delta=1e-4):
        for ours, theirs in zip(actual, expected, strict=True):
            self.assertAlmostEqual(ours, theirs, delta=delta)


class LlamaOnEitherDevice(LlamaCase):
    """tests/cuda runs these on the emulator too, so they are tiny."""

    def fine_tune_export_and_reload(self, tiny, *mesh):
        source, exported = self.folder / "source", self.folder / "exported"
        flags = tiny.write(source)
        (source / "tokenizer.json").write_text("{}")
        self.assert_close(figures(*flags, *mesh, "--export", exported), tiny.expected)
        self.assertEqual({f.name for f in exported.iterdir()}, {"config.json", "model.safetensors", "tokenizer.json"})
        config = json.loads((exported / "config.json").read_text())
        self.assertEqual(config, {key: "float32" if "dtype" in key else value for key, value in tiny.config.items()})
        self.assert_close(figures(*flags, "--model", exported, "--steps", 1)[:1], tiny.expected[-1:])

    def test_a_tied_model_trains_as_in_transformers(self):
        self.fine_tune_export_and_reload(tiny_llama.TIED, "--tp", 3)

    def test_an_untied_model_trains_as_in_transformers(self):
        self.fine_tune_export_and_reload(tiny_llama.UNTIED, "--dp", 2, "--tp", 2)

    def test_experts_train_alike_on_one_rank_and_on_four(self):
        flags = ["--experts", 3, "--steps", 1, "--batch", 3, "--context", 4, "--sample", 1]
        alone = figures(*flags)
        self.assertLess(alone[-1], 0.9 * alone[0])
        self.assert_close(figures(*flags, "--dp", 2, "--tp", 2), alone)


class LlamaOnTheCpu(LlamaCase):
    def test_it_trains_alike_under_every_layout(self):
        alone = figures()
        self.assertEqual(len(alone), 61)
        self.assertLess(alone[-3], 0.8 * alone[0])
        for dp, tp in [(3, 1), (1, 4), (2, 2)]:
            self.assert_close(figures("--dp", dp, "--tp", tp), alone, delta=1e-3)

    def test_it_prints_the_same_on_every_back_end(self):
        command = ["train_transformer", "--dp", 2, "--tp", 2, "--experts", 4, "--steps", 5, "--sample", 5]
        threads = output(*command)
        self.assertRegex(threads, r"sample: .{37}\n")
        for backend in ("mpi", "gloo"):
            self.assertEqual(output(*command, "--backend", backend, ranks=4), threads)

    def test_the_random_model_can_be_exported_again_and_loaded(self):
        tokens, exported = self.folder / "tokens", self.folder / "exported"
        tiny_llama.write_tokens(tokens, range(200))
        flags = ["--tokens", tokens, "--batch", 2, "--context", 8, "--sample", 1]
        figures(*flags, "--steps", 1, "--export", exported)
        last = figures(*flags, "--steps", 2, "--export", exported)[-1]
        self.assertEqual(figures(*flags, "--steps", 1, "--model", exported)[0], last)

    def assert_refused(self, flags, message):
        result = run("train_transformer", *flags)
        self.assertEqual((result.returncode, result.stdout), (1, ""), message)
        self.assertIn(message, result.stderr)

    def test_bad_flags_and_files_are_refused_before_training(self):
        source, other, link = self.folder / "source", self.folder / "other", self.folder / "link"
        flags = tiny_llama.TIED.write(source)
        tiny_llama.UNTIED.write(other)
        link.symlink_to(source)
        for name, tokens in {"high": [0] * 9 + [23], "negative": [0, -1] * 5, "short": [0] * 6}.items():
            tiny_llama.write_tokens(self.folder / name, tokens)
        (self.folder / "odd").write_bytes(bytes(41))
        for more, message in [
            (["--model", self.folder], "cannot read the model's config"),
            (["--tokens", self.folder / "missing"], "cannot read the token file"),
            (["--tokens", self.folder / "high"], "is 23, but the model has the ids 0 to 22"),
            (["--tokens", self.folder / "negative"], "is -1, but"),
            (["--tokens", self.folder / "short"], "too short"),
            (["--tokens", self.folder / "odd"], "not a whole number of int32"),
            (["--text", source / "tokens"], "not both"),
            (["--tp", 2], "--tp 2 must divide the number of heads"),
            (["--dp", 4], "--dp 4 is more than its 3 sequences"),
            (["--context", 2049], "max_position_embeddings"),
            (["--lr", "nan"], "--lr needs a number"),
            (["--experts", 2], "takes no --model"),
            (["--export", link], "is the folder of --model"),
            (["--export", other], "holds another model"),
            (["--export", self.folder / "odd"], "cannot write"),
            (["--export", self.folder / "model.safetensors"], "needs a folder"),
        ]:
            self.assert_refused([*flags, *more], message)
        self.assert_refused(["--model", source], "--model needs --tokens")
        self.assert_refused(["--experts", 1], "at least 2")
        self.assert_refused(["--experts", 2, "--export", self.folder / "new"], "no Llama with experts")

    def test_models_that_it_would_compute_wrongly_are_refused(self):
        source = self.folder / "source"
        flags = tiny_llama.TIED.write(source)
        for change, message in [
            ({"model_type": "qwen2"}, 'model_type is "qwen2"'),
            ({"rope_scaling": {"type": "linear", "factor": 2}}, "no rope scaling"),
            ({"rope_parameters": {"rope_type": "llama3"}}, "no rope scaling"),
            ({"attention_bias": True}, "attention_bias is true"),
            ({"mlp_bias": True}, "mlp_bias is true"),
            ({"hidden_act": "gelu"}, "hidden_act"),
            ({"attention_dropout": 0.1}, "attention_dropout"),
            ({"hidden_size": None}, "hidden_size is missing"),
            ({"vocab_size": "23"}, "needs a whole number"),
            ({"num_key_value_heads": 4}, "divisor"),
            ({"head_dim": 3}, "even width"),
            ({"intermediate_size": 21}, "mlp.down_proj.weight"),
            ({"num_hidden_layers": 1}, "does not describe"),
            ({"tie_word_embeddings": False}, "lm_head.weight"),
        ]:
            (source / "config.json").write_text(json.dumps(tiny_llama.TIED.config | change))
            self.assert_refused(flags, message)
        (source / "config.json").write_text("{")
        self.assert_refused(flags, "not a valid JSON object")
        own_head = {"lm_head.weight": [tiny_llama.VOCABULARY, tiny_llama.WIDTH]}
        self.assert_refused(tiny_llama.TIED.write(self.folder / "falsely tied", own_head), "lm_head.weight")

    def test_stored_rotary_frequencies_are_passed_over(self):
        flags = tiny_llama.TIED.write(self.folder / "old", {"model.layers.0.self_attn.rotary_emb.inv_freq": [2]})
        self.assert_close(figures(*flags), tiny_llama.TIED.expected)


unittest.main()

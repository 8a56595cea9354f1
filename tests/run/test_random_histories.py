"""A run directory under random sequences of what people do with one."""

import os
import random
import shutil
import signal
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

import jaxhp
from jaxhp.base.config.flat import build
from jaxhp.cli import main
from jaxhp.run.store.run_directory import RunDirectory
from tests import runs, stand_in

OPERATIONS = 25
OTHER_SETTINGS = [
    *(f"--checkpoint.keep {count}" for count in (0, 1, 1, 2)),
    *(f"--checkpoint.every {count}" for count in (0, 2)),
    *("--checkpoint.keep-every 3", "--checkpoint.keep-best --eval.every 2", "--checkpoint.no-keep-best"),
    *("--optimizer.lr 0.01", "--eval.batches 1"),
]
OWN_FILES = [
    *("notes.txt", "tokenizer/spm.model", "checkpoints/README", "checkpoints/model.pruned/weights"),
    *(
        "checkpoints/NEWEST/notes.txt",
        "checkpoints/NEWEST/params/notes.txt",
        "checkpoints/NEXT/results.csv",
        "checkpoints/007/plan.txt",
    ),
]


@dataclass(frozen=True)
class Run:
    path: Path
    step: int = 0  # the last that it finished
    inherited: int = 0  # batches from before a fork
    first_line: int = 1  # of its metrics, as the earlier ones may have been archived

    @property
    def newest(self):
        return self.path / f"checkpoints/{self.step}"


@dataclass
class History:
    """Each public method is something that a user does to a run. It returns what the run should be afterwards."""

    root: Path
    text: Path
    rng: random.Random
    monkeypatch: pytest.MonkeyPatch
    tallies: list[float]  # after each batch of an undisturbed run
    own_texts: set[str] = field(default_factory=set)
    archived: list[Path] = field(default_factory=list)

    def resume_with_other_settings(self, run):
        step = run.step + self.rng.randint(1, 3)
        before = RunDirectory(run.path).steps()
        assert stand_in.resume(run.path, f"--stop-after {step} {self.rng.choice(OTHER_SETTINGS)}") == 0
        self._check_kept(RunDirectory(run.path), before)
        return replace(run, step=step)

    def resume_as_another_run(self, run):
        assert stand_in.resume(run.path, self.rng.choice(["--seed 7", "--model.width 32", "--batch.size 4"])) == 2
        return run

    def stop_with_a_signal(self, run):
        return self._interrupt(run, lambda: signal.raise_signal(signal.SIGTERM), 128 + signal.SIGTERM)

    def move_while_training(self, run):
        moved = self._new_path()
        with self.monkeypatch.context() as patch:
            stand_in.after_step(patch, run.step + 2, lambda: run.path.rename(moved))
            assert stand_in.resume(run.path, f"--stop-after {run.step + 3}") == 0
        assert not os.path.lexists(run.path)
        return replace(run, path=moved, step=run.step + 3)

    def fork(self, run):
        out = self._new_path()
        assert stand_in.resume(out, f"--fork {run.path} --stop-after 1") == 0
        self.check(run)
        return Run(out, 1, run.inherited + run.step)

    def move(self, run):
        return replace(run, path=run.path.rename(self._new_path()))

    def link(self, run):
        (link := self._new_path()).symlink_to(run.path)
        return replace(run, path=link)

    def back_up_with_hard_links_and_go_on(self, run):
        backup = shutil.copytree(run.path, self._new_path(), copy_function=os.link)
        later = self.resume_with_other_settings(run)
        self.check(replace(run, path=backup))
        return later

    def archive_the_newest_checkpoint_and_link_to_it(self, run):
        if not run.newest.is_symlink():
            self.archived.append(archive := run.newest.rename(self._new_path()))
            run.newest.symlink_to(archive)
        return run

    def prune_by_hand(self, run):
        for step in RunDirectory(run.path).steps()[:-1]:
            (run.path / f"checkpoints/{step}").rename(self._new_path())
        return run

    def archive_a_part(self, run):
        part = run.path / self.rng.choice(["config.yaml", "metrics.jsonl", "tokenizer"])
        if not part.exists():
            return run
        part.rename(self._new_path())
        return replace(run, first_line=run.step + 1) if part.name == "metrics.jsonl" else run

    def add_a_file(self, run):
        name = self.rng.choice(OWN_FILES).replace("NEWEST", str(run.step)).replace("NEXT", str(run.step + 1))
        (run.path / name).parent.mkdir(exist_ok=True)
        if name.startswith("tokenizer") and not (run.path / "tokenizer/tokenizer.json").exists():
            (run.path / "tokenizer").rmdir()
        else:
            self._append_own_text(run.path / name)
        return run

    def comment_the_config(self, run):
        if (run.path / "config.yaml").exists():
            self._append_own_text(run.path / "config.yaml")
        return run

    def read(self, run):
        """A model is opened, the run goes on, and only then are the weights read."""
        model, later = jaxhp.load(run.path), self.resume_with_other_settings(run)
        expected = run if run.newest.exists() else later
        assert stand_in.tally(model) == self.tallies[expected.inherited + expected.step - 1]
        return later

    def check(self, run):
        lines = list(RunDirectory(run.path).read_metrics())
        assert runs.column(lines, "step") == list(range(run.first_line, run.step + 1))
        assert runs.column(lines, "loss") == self.tallies[run.inherited + run.first_line - 1 : run.inherited + run.step]
        assert RunDirectory(run.path).steps()[-1] == run.step
        assert all((archive / "params/_METADATA").exists() for archive in self.archived)
        files = (Path(folder, name) for folder, _, names in os.walk(self.root) for name in names)
        everything = b"".join(path.read_bytes() for path in files if ".ocdbt" not in path.name)
        assert [text for text in self.own_texts if text.encode() not in everything] == []

    def _check_kept(self, directory, before):
        """Each checkpoint that a rule asks for is still there."""
        rules, after = build(directory.stored_settings()).checkpoint, directory.steps()
        ever = sorted({*before, *after})
        assert set(after) >= set(ever[-rules.keep :])  # with 0, all
        assert set(after) >= {step for step in ever if rules.keep_every and step % rules.keep_every == 0}

    def _interrupt(self, run, action, status):
        with self.monkeypatch.context() as patch:
            stand_in.after_step(patch, run.step + 1, action)
            assert stand_in.resume(run.path) == status
        return replace(run, step=runs.metrics(run.path)[-1]["step"])

    def _append_own_text(self, path):
        self.own_texts.add(text := f"# the user's note {len(self.own_texts)}\n")
        before = path.read_text() if path.exists() else ""
        path.unlink(missing_ok=True)  # as an editor saves
        path.write_text(before + text)

    def _new_path(self):
        return self.root / f"{self.rng.getrandbits(48):x}"


@pytest.fixture(scope="module")
def tallies(tmp_path_factory, text):
    with pytest.MonkeyPatch.context() as patch:
        stand_in.install(patch)
        return runs.column(stand_in.train(tmp_path_factory.mktemp("undisturbed"), text, "--steps 200"), "loss")


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_no_history_loses_a_file_or_a_finished_step(tmp_path, text, monkeypatch, tallies, seed):
    stand_in.install(monkeypatch)
    history, run = History(tmp_path, text, random.Random(seed), monkeypatch, tallies), Run(tmp_path / "first", 1)
    operations = [name for name, value in vars(History).items() if callable(value) and name[0] != "_"]
    operations.remove("check")
    assert main(stand_in.arguments(run.path, text, "--steps 200 --stop-after 1 --checkpoint.keep 1")) == 0
    for name in history.rng.sample(2 * operations, OPERATIONS):
        print(f"--- {name} at step {run.step}")
        run = getattr(history, name)(run)
        history.check(run)
    history.check(history.resume_with_other_settings(run))

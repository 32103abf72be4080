"""A script must see and do the same under `datafetch run` as under plain `python`."""

import py_compile
import zipapp

import pytest

import datafetch
from tests.support import python

# Runs a program as `datafetch run` does, but without the seconds that importing torch takes.
LAUNCHER = """
import sys
from datafetch.cli.arguments import parser
from datafetch.cli.as_main import Program

options = parser().parse_args(["run", *sys.argv[1:]])
program = Program(options.program[0], options.program[1:], is_module=options.is_module)
program.enter()
program.run()
"""

LOOKS_AROUND = '''
"""The docstring."""
import atexit, multiprocessing, pickle, sys

def annotated(value: int): ...

class Mine:
    def where(self):
        return __name__, sys.argv, sys.path[0]

def look():
    main = sys.modules["__main__"]
    print(sorted(vars(main)), vars(main) is globals(), __doc__, __package__, type(__builtins__), type(__loader__))
    print(__spec__ and (__spec__.name, __spec__.origin), look.__code__.co_filename, annotated.__annotations__)
    print(sys.argv, sys.orig_argv[1:], sys.path, pickle.dumps(Mine()))

def at_exit():
    print(sys.argv, type(pickle.loads(pickle.dumps(Mine()))))

if __name__ == "__main__":
    print(__file__, __cached__)
    look()
    atexit.register(at_exit)
    if "spawn" in sys.argv:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(Mine().where))
'''


@pytest.mark.parametrize(
    "program",
    [
        ["app/train.py", "spawn", "--save", "x", "-m"],
        ["./app/../app/train.py", "--", "-h"],
        ["link.py"],
        ["train.pyc"],
        ["app"],
        ["app.pyz"],
        ["-m", "app.train", "spawn"],
        ["-m", "app"],
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("flags", [["-u"], ["-P"]], ids=" ".join)
def test_a_program_cannot_tell_how_it_was_started(tmp_path, program, flags):
    (tmp_path / "app").mkdir()
    for name in ("train.py", "__main__.py"):
        (tmp_path / "app" / name).write_text(LOOKS_AROUND)
    (tmp_path / "link.py").symlink_to("app/train.py")
    py_compile.compile(tmp_path / "app" / "train.py", tmp_path / "train.pyc")
    zipapp.create_archive(tmp_path / "app", tmp_path / "app.pyz")
    (tmp_path / "launcher.py").write_text(LAUNCHER)
    plain = python(*flags, *program, cwd=tmp_path)
    ours = python(*flags, "launcher.py", *program, cwd=tmp_path)
    # With -P the working directory is not on the path, so Python itself finds no module there.
    assert plain.returncode == (flags == ["-P"] and program[0] == "-m"), plain.stderr
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout), ours.stderr


CONSTRUCTS = """
import dataclasses, inspect, pickle, sys
import torch
from torch.utils.data import DataLoader

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor([float(index)])

class Loader(DataLoader):
    def __init__(self, rows, size, **options):
        self.size = size
        super().__init__(rows, **options)

class DeeperLoader(Loader):
    def __init__(self, name, **options):
        super().__init__(Rows(), 3, **options)
        self.name = name

def construct(pl):
    class Base(pl.LightningDataModule):
        def __init__(self, batch_size=4):
            super().__init__()
            self.save_hyperparameters()

    class Middle(Base):
        def __init__(self, root="photos", **others):
            super().__init__(**others)

    class Top(Middle):
        def __init__(self, name, size=8):
            super().__init__(f"data/{name}", batch_size=size)

        def predict_dataloader(self):
            return DeeperLoader("mine", batch_size=2)

    class WithoutSuper(pl.LightningDataModule):
        def __init__(self, first=1):
            pl.LightningDataModule.__init__(self)
            self.save_hyperparameters()

    class AlsoWithout(WithoutSuper):
        def __init__(self, second=2):
            WithoutSuper.__init__(self)

    class Above(AlsoWithout):
        def __init__(self, third=3):
            super().__init__()

    @dataclasses.dataclass
    class Fields(Base):
        folder: str = "here"

        def __post_init__(self):
            super().__init__()

    class Model(pl.LightningModule):
        def __init__(self, rate=0.1):
            super().__init__()
            self.data = Top("inner")

        def predict_step(self, batch):
            loader = self.trainer.predict_dataloaders
            return type(loader).__name__, loader.name, loader.size, batch.tolist()

    for data in (Base(), Middle(batch_size=2), Top("cats"), Above(), Fields(), Model().data):
        print(dict(data.hparams), inspect.getfullargspec(type(data).__init__))
    saved = {Base.CHECKPOINT_HYPER_PARAMS_KEY: {"batch_size": 5, "dropped": 1}}
    torch.save(saved | {"pytorch-lightning_version": pl.__version__}, "data.ckpt")
    print(dict(Base.load_from_checkpoint("data.ckpt").hparams))
    # To predict, Lightning builds the loader again from the arguments of its constructor.
    print(pl.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False).predict(Model(), Top("dogs")))

if __name__ == "__main__":
    import lightning.pytorch, pytorch_lightning

    construct(lightning.pytorch)
    construct(pytorch_lightning)
    print(__file__, sys.argv, sys.path, pickle.dumps(Rows()))
    print(list(Loader(Rows(), 1, num_workers=1, multiprocessing_context="spawn")))
    sys.excepthook = lambda kind, error, trace: print("hooked", repr(error), trace.tb_frame.f_code.co_filename)
    raise KeyError("mine")
"""


def test_hyperparameters_rebuilt_loaders_and_spawned_workers_are_as_under_python(tmp_path):
    pytest.importorskip("pytorch_lightning")
    (tmp_path / "train.py").write_text(CONSTRUCTS)
    plain, ours = (python(*start, "train.py", cwd=tmp_path) for start in ([], ["-m", "datafetch", "run"]))
    assert "hooked KeyError('mine')" in plain.stdout, plain.stderr
    assert plain.stdout.count("'name': 'cats'") == 2
    assert (ours.returncode, ours.stdout.splitlines()) == (1, plain.stdout.splitlines()), ours.stderr
    assert "Judged:" in ours.stderr


SETS_THREADS = """
import os, random
os.environ["OMP_NUM_THREADS"] = "2"
random.seed(0)
import helper
print(helper.torch.get_num_threads(), random.random())
"""


def test_what_a_script_sets_before_it_imports_torch_takes_effect(tmp_path):
    (tmp_path / "train.py").write_text(SETS_THREADS)
    (tmp_path / "helper.py").write_text("import lightning, torch\nlist(torch.utils.data.DataLoader(range(4), 2))\n")
    run = python("-m", "datafetch", "run", "--no-lines", "--level=auto", "--save=run.db", "train.py", cwd=tmp_path)
    assert run.stdout == python("train.py", cwd=tmp_path).stdout, run.stderr
    assert len(datafetch.load(tmp_path / "run.db").steps) == 2

"""The cell with which each notebook installs the package, against a stand-in for pip."""

from types import SimpleNamespace

import nbformat
import pytest

from tests.helpers import ROOT

CELLS = [nbformat.read(path, 4).cells[0].source for path in sorted((ROOT / "notebooks").glob("*.ipynb"))]


class Kernel:
    """It has imported NumPy, and not `unused`. Its pip upgrades whatever is not pinned."""

    def __init__(self, monkeypatch, plugins=(), must_upgrade=(), error=""):
        self.monkeypatch, self.must_upgrade, self.error = monkeypatch, must_upgrade, error
        self.versions = dict.fromkeys(["numpy", "unused", *plugins], "1")
        self.names, self.commands, self.has_package = {}, [], False

    def pip(self, command, **options):
        self.commands.append(command)
        pins = command[-1].read_text().split() if "--constraint" in command else []
        if self.error or any(f"{name}==1" in pins for name in self.must_upgrade):
            return SimpleNamespace(returncode=1, stderr=self.error)
        self.versions = {name: "1" if f"{name}==1" in pins else "2" for name in self.versions}
        self.has_package = True
        return SimpleNamespace(returncode=0)

    def run_cell(self):
        with self.monkeypatch.context() as patch:
            patch.setattr("importlib.util.find_spec", lambda name: self.has_package or None)
            patch.setattr("importlib.metadata.distributions", lambda: [SimpleNamespace(name=n) for n in self.versions])
            patch.setattr("importlib.metadata.packages_distributions", lambda: {n: [n] for n in self.versions})
            patch.setattr("importlib.metadata.version", lambda name: self.versions[name])
            patch.setattr("subprocess.run", self.pip)
            exec(CELLS[0].replace('SOURCE = ""', 'SOURCE = "clone"'), self.names)


def test_every_notebook_has_the_same_cell():
    assert len(set(CELLS)) == 1 < len(CELLS)


@pytest.mark.parametrize(
    ("present", "extras"),
    [([], []), (["jax_cuda12_plugin"], ["cuda12"]), (["libtpu", "jax-cuda13-plugin"], ["cuda13", "tpu"])],
)
def test_the_installed_plugins_move_with_jax(monkeypatch, present, extras):
    kernel = Kernel(monkeypatch, plugins=present)
    kernel.run_cell()
    (command,) = kernel.commands
    assert command[2:-2] == ["pip", "install", "clone[demo]", *(f"jax[{extra}]>=0.10.2" for extra in extras)]


def test_what_the_kernel_has_imported_is_kept_if_it_can_be(monkeypatch):
    kernel = Kernel(monkeypatch, must_upgrade=["unused"])
    kernel.run_cell()
    assert kernel.versions == {"numpy": "1", "unused": "2"}


def test_otherwise_the_cell_asks_for_a_restart_until_it_gets_one(monkeypatch):
    kernel = Kernel(monkeypatch, must_upgrade=["numpy"])
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"replaced numpy, which .* Restart the kernel"):
            kernel.run_cell()
    kernel.names.clear()
    kernel.run_cell()
    assert len(kernel.commands) == 2


def test_a_failed_install_shows_what_pip_said(monkeypatch):
    with pytest.raises(RuntimeError, match="no such folder"):
        Kernel(monkeypatch, error="no such folder").run_cell()

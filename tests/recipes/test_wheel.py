"""The wheel works outside the checkout."""

import sys
import sysconfig
import venv

from tests.recipes.forked import FORK_RANKS, Forked
from tests.recipes.lab import ROOT, finish, lines, start
from tests.recipes.test_docs import write_files_that_the_manual_names

# The installed command, in a process that has imported the libraries already and forgets the checkout.
INSTALLED = """
import runpy, sys
for name in [name for name in sys.modules if name.partition(".")[0] == "padless"]:
    del sys.modules[name]
sys.path.insert(0, {site!r})
import padless
assert padless.__file__.startswith({site!r})
runpy.run_path({command!r}, run_name="__main__")
"""


def test_an_installed_padless_runs_sweeps_and_launches_a_users_own_recipe(model_folder, tmp_path):
    def run(*command):
        return finish(start(command, tmp_path, env={"PYTHONPATH": ""})).stdout

    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT)
    venv.create(tmp_path / "env", symlinks=True)
    python, padless = tmp_path / "env/bin/python", tmp_path / "env/bin/padless"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        "--no-index",
        *tmp_path.glob("*.whl"),
    )
    # The dependencies are borrowed. A folder named in a .pth file does not bring its own .pth files along,
    # so the checkout stays out of reach.
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import padless; print(padless.__file__)").startswith(str(site))

    assert "sampler: bucketed, sequential, shuffled" in run(padless, "--help")
    smoke = [f"model.name_or_path={model_folder}", "debug=smoke"]
    shown = run(padless, "grpo", "-m", "sampler=bucketed", "sampler.seed=42,43", *smoke)
    assert "bucketed (seed 43" in shown
    assert len(list(tmp_path.glob("multirun/grpo/*/report.html"))) == 1

    write_files_that_the_manual_names(tmp_path)
    (script := tmp_path / "installed.py").write_text(INSTALLED.format(site=str(site), command=str(padless)))
    launch = ["launch", "--nproc", "2", "rloo.py", "--config-dir", "my_conf", "experiment=mine", *smoke]
    shown = finish(Forked([sys.executable, str(script), *launch], tmp_path, **FORK_RANKS)).stdout
    assert "x 2, sharded" in shown
    (folder,) = tmp_path.glob("outputs/rloo/*")
    assert lines(folder)[-1]["train/lr"] == 5e-6

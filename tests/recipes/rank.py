"""`python rank.py <recipe> <arguments>`: one rank of a run, without `hydra.main`.

It composes the config once, where the command does three times, which is a fifth of a tiny run.
"""

import sys

from padless.launch.compose import run_job
from padless.launch.process import exit_on_error, prepare_process, watch_peers
from padless.run import load_recipe

if __name__ == "__main__":
    prepare_process()
    recipe = load_recipe(sys.argv[1])
    setup = recipe.configure(sys.argv[2:])
    watch_peers(setup.ranks)
    with exit_on_error(setup.ranks):  # or the other ranks would wait for one that has failed
        run_job(recipe, setup)
    setup.ranks.leave()

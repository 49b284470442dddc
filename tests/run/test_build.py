"""What `run_recipe` does with a recipe's function."""

from tests.recipes.lab import edited, lines, write_rows


def test_eval_only_does_not_call_a_recipe_that_cannot_read_the_data(lab, tmp_path):
    script = edited("dpo", "    reference = run", '    print("recipe called")\n    reference = run', tmp_path)
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "say", "answer": "word"}])
    for name, rows, is_called in [("pairs", lab.rows, True), ("prompts", prompts, False)]:
        settings = "eval_only=true", "data.path=null", f"data.eval_path={rows}"
        result = lab.run("dpo", tmp_path / name, *settings, script=script)
        assert ("recipe called" in result.stdout) == is_called
        assert "eval/reward" in lines(tmp_path / name)[0]

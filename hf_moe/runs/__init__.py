"""Running a recipe. `run` has the steps in order."""

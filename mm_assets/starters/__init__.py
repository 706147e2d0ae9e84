"""First recipes: the demo, and one guessed from a source."""

"""The built-in columns. They use only what a user's own column can. `recipe/built_ins.py` lists them."""

"""The published format, written and read. docs/format.md describes it."""

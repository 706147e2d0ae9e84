"""What one pass over a source finds out, beside its rows."""

from __future__ import annotations

from dataclasses import dataclass, field

from mm_assets.urls import without_secrets


@dataclass
class Notes:
    given: int = 0
    """Rows that `source.transform` was given so far."""
    returned: int = 0
    """Rows that it returned."""
    digest: str = ""
    """SHA-256 of its code as it ran."""
    transform_seconds: float = 0.0
    """The time that it took, with its imports."""
    encodings: set[str] = field(default_factory=set)
    """Of the files that were read: as the recipe names them, or as ftfy does."""
    unnamed_columns: int = 0
    """The width of a table whose header looks like one of its rows."""
    warnings: dict[str, str] = field(default_factory=dict)
    """By kind."""

    def warn(self, kind: str, sentences: str) -> None:
        """The first of a kind stands for all."""
        if kind not in self.warnings:
            self.warnings[kind] = without_secrets(sentences)

"""Labelled data as annotation tools, spreadsheets and public datasets save it, read into examples."""

from .examples import Example, read_examples

__all__ = ["Example", "read_examples"]

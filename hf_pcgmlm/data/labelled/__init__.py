"""Labelled data as annotation tools, spreadsheets and public datasets save it. Start at examples.py."""

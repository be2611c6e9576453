"""Initialization of new models."""

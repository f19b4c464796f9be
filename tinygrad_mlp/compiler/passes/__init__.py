"""Rewrites of a program that make it quicker to run."""

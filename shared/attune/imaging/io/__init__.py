"""Readers for image files and their sidecars."""

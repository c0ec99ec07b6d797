"""Prediction, evaluation, directory watching and drift monitoring."""

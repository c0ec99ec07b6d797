"""Explanations of predictions: SHAP and attention maps, and their scores in atlas regions."""

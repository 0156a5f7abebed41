"""Recipes about kernels, their launches and the gaps between them."""

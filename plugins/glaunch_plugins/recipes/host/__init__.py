"""Recipes about operators, runtime calls and named ranges."""

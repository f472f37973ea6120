"""Translates other trainers' configs into ours. Only config loading and weight import use this package."""

"""Predicts a run: its memory and disk by arithmetic, and its speed on a virtual clock."""

"""Whole networks: scaling, lift, ODE blocks and read-out."""
